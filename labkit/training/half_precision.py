"""TRL's supervised trainer, for frozen weights in bfloat16 on a CPU."""

from typing import Any

import torch.nn.functional as F
import trl
from peft.helpers import disable_input_dtype_casting
from torch import Tensor


class HalfPrecisionTrainer(trl.SFTTrainer):
    """The same loss. TRL's has a fast kernel only for GPUs, and here would score every prompt token too."""

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        label_bt = inputs.pop("labels")[:, 1:]
        taught_bt = label_bt >= 0
        network = self.accelerator.unwrap_model(model)
        head = network.get_output_embeddings()
        with (
            head.register_forward_pre_hook(lambda _, given: given[0][:, :-1][taught_bt]),
            disable_input_dtype_casting(network),  # autocast would only undo it
        ):
            logits_nv = model(**inputs, use_cache=False).logits
        return F.cross_entropy(logits_nv.float(), label_bt[taught_bt])
