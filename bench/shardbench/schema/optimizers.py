"""What is known of an optimizer without torch. worker/loop/optimizers.py builds it and reads its state."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OptimizerSpec:
    name: str  # its class
    arguments: dict[str, float]
    state_bytes: int  # for each parameter, like the next
    master_bytes: int = 4

    @property
    def held_bytes(self) -> int:
        """The bytes that each parameter needs between steps."""
        return self.master_bytes + self.state_bytes


def optimizer_spec(setting: str, lr: float, eps: float, weight_decay: float, master_weights: str) -> OptimizerSpec:
    """Describe an optimizer. Adafactor's state, a row and a column of each matrix, is counted as 0."""
    master, plain = 2 if master_weights == "bf16" else 4, {"lr": lr, "weight_decay": weight_decay}
    adam = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
    name, arguments, state = {
        "adamw": ("AdamW", adam, 2 * master),
        "adamw-8bit": ("AdamW8bit", adam, 2),
        "adafactor": ("Adafactor", plain, 0),
        "sgd": ("SGD", plain, 0),
    }[setting]
    return OptimizerSpec(name, arguments, state, master)
