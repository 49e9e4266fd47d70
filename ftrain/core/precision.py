"""The number formats of a run. Gradients are summed, and the loss is taken, in fp32 in all of them."""

from dataclasses import dataclass

import torch

from ftrain.core.errors import RunError, unknown


@dataclass(frozen=True)
class Precision:
    """A number format: the dtypes of products and of stored weights, and whether loss scaling or fp8 is on."""

    name: str
    compute: torch.dtype
    storage: torch.dtype = torch.float32
    scales_loss: bool = False
    fp8_products: bool = False

    def not_finite(self, what: str) -> RunError:
        """Returns the error for outputs that hold NaN or infinity, from which no answer may be drawn."""
        if self.compute == torch.float16:
            advice = "Its activations probably overflow fp16. Set train.precision or --precision to fp32."
        else:
            advice = "Its weights or its activations hold NaN or infinity."
        return RunError(f"The model's outputs for {what} are not finite. {advice}")


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp32", torch.float32),
        Precision("bf16", torch.bfloat16),
        Precision("bf16-pure", torch.bfloat16, storage=torch.bfloat16),
        Precision("fp16", torch.float16, scales_loss=True),
        Precision("fp8", torch.bfloat16, fp8_products=True),
    )
}


def precision_named(name: str, auto: str) -> Precision:
    """Returns the precision called `name`. `auto` is the name that "auto" stands for on the run's device."""
    if name not in ("auto", *PRECISIONS):
        raise unknown("precision", name, ["auto", *PRECISIONS])
    return PRECISIONS[auto if name == "auto" else name]
