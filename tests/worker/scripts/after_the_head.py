"""For models that change their logits, how far a chunked loss and its gradients are from the whole one's."""

import json

import torch
import transformers

from shardbench.worker.loop.loss import SlicedHead, summed_loss

SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 2, "initializer_range": 0.5, "pad_token_id": 0}
BART = {"vocab_size": 50, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
models = {
    "gemma2": transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**SMALL, final_logit_softcapping=2.0)),
    "cohere": transformers.CohereForCausalLM(transformers.CohereConfig(**SMALL, logit_scale=0.25)),
    "granite": transformers.GraniteForCausalLM(transformers.GraniteConfig(**SMALL, logits_scaling=4.0)),
    "bart": transformers.BartForConditionalGeneration(transformers.BartConfig(**BART)),
}
models["bart"].final_logits_bias.normal_()
tokens, gaps = torch.randint(3, 50, (2, 9)), {}
for name, model in models.items():

    def logits(model=model):
        return model.eval()(input_ids=tokens).logits

    whole = summed_loss(logits(), tokens)
    expected = torch.cat([each.flatten() for each in torch.autograd.grad(whole, [*model.parameters()])])
    sliced = SlicedHead(model, 4).loss(logits, tokens)
    found = torch.cat([each.flatten() for each in torch.autograd.grad(sliced, [*model.parameters()])])
    gaps[name] = [(sliced / whole - 1).item(), ((found - expected).norm() / expected.norm()).item()]
print(json.dumps(gaps))
