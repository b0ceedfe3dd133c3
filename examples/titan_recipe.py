"""torchtitan's own recipe for Llama 3, at the size of 1B, with this file's bytes in place of C4 and its tokenizer."""

from dataclasses import dataclass, replace
from pathlib import Path

from torchtitan.components.data import ConcatThenSplitPackingConfig, HuggingFaceRandomAccessSource
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.models.deepseek_v3 import build_model_config as deepseek_config
from torchtitan.models.llama3 import build_model_config
from torchtitan_recipes.models.deepseek_v3 import decoder_vocab_size
from torchtitan_recipes.models.llama3 import llama3_8b


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()
        self.bos_id, self.eos_id = 256, 257

    def encode(self, text, **_):
        return [self.bos_id, *text.encode(), self.eos_id]

    def decode(self, tokens, **_):
        return bytes(token for token in tokens if token < 256).decode()

    def get_vocab_size(self):
        return 258


def llama():
    recipe = llama3_8b(seq_len=8192)
    # Its default attention needs FlashAttention 3 on an H100, which is not on PyPI.
    recipe.model = build_model_config("1B", seq_len=8192, parallelism=recipe.parallelism, attn_backend="flex")
    options = {"data_files": [__file__] * 64, "sample_by": "document"}
    source = HuggingFaceRandomAccessSource.Config(path="text", split="train", load_dataset_kwargs=options)
    recipe.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=replace(DATASETS["c4_test"], source=source))
    recipe.tokenizer, recipe.hf_assets_path = Bytes.Config(), str(Path(__file__).parent)
    return recipe


def pipeline():
    recipe = llama()
    recipe.model.enable_weight_tying = False  # which its pipelines cannot do
    recipe.parallelism.pipeline_parallel_degree, recipe.parallelism.num_pp_microbatches = 2, 4
    return recipe


def experts():
    recipe = llama()
    recipe.parallelism.expert_parallel_degree = 8
    recipe.model = deepseek_config("debugmodel", seq_len=8192, parallelism=recipe.parallelism, attn_backend="flex")
    recipe.loss.loss_fn.global_vocab_size = decoder_vocab_size(recipe.model)
    recipe.training.disable_cuda_graphs = True  # its routing makes the host wait, which a graph cannot hold
    return recipe
