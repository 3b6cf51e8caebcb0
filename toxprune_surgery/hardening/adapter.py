"""The changes to a loaded model: the detector neurons and LoRA. Both are low-rank updates."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import peft
import torch
from torch.nn.functional import normalize, one_hot
from transformers.pytorch_utils import Conv1D

from toxprune_surgery.hardening.config import HardeningConfig
from toxprune_surgery.hardening.detector import Detector
from toxprune_surgery.hardening.layers import Mlp, Projection, get_weight

# Scales the detector's pre-activations, so that SiLU and GELU are as sharp as ReLU at the threshold.
_GATE_SCALE = 4.0
_MAX_PROTECTED_RANK = 128
_ADAPTER_NAME = "default"


class LowRankUpdate(NamedTuple):
    """`left @ right` is added to a weight of shape (out_features, in_features)."""

    left: torch.Tensor
    right: torch.Tensor


class Adapter:
    """Attaches the updates to a model without changing its weights, so that it also serves as the teacher."""

    def __init__(self, model: Any, lora_layers: Sequence[Any], config: HardeningConfig, seed: int) -> None:
        self._is_enabled = True
        self._is_flag_enabled = True
        self._detector_updates: defaultdict[Any, list[LowRankUpdate]] = defaultdict(list)
        self._flag: tuple[Any, torch.Tensor] | None = None  # the layer that writes it, and its right factor
        self.flag_parameters: list[torch.Tensor] = []
        self.detector_neuron_count = 0
        self._protected_bases: dict[Any, torch.Tensor] = {}
        names = {layer: name for name, layer in model.named_modules()}
        lora_config = peft.LoraConfig(
            r=config.lora_rank,
            lora_alpha=config.lora_alpha,
            target_modules=[names[layer] for layer in lora_layers],
            fan_in_fan_out=isinstance(lora_layers[0], Conv1D),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._peft_model = peft.get_peft_model(model, lora_config).eval()
        self._lora_layers = [
            layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)
        ]
        self.lora_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    @property
    def parameters(self) -> list[torch.Tensor]:
        return self.flag_parameters + self.lora_parameters

    @torch.no_grad()
    def protect_clean_subspace(
        self, run_clean_text: Callable[[], object], fraction: float, seed: int
    ) -> None:
        """Find the directions of each LoRA input that clean text mostly uses, for `project_parameters`.

        This is one pass of a randomized SVD. LoRA then changes clean text less for the same effect on a flag.
        """
        generator = torch.Generator().manual_seed(seed)
        sketches: dict[Any, torch.Tensor] = {}

        def update_sketch(probe: torch.Tensor, layer: Any, arguments: tuple[torch.Tensor]) -> None:
            # Normalized, so that attention sinks do not dominate.
            inputs = normalize(arguments[0].reshape(-1, len(probe)).to(probe), dim=-1)
            sketches[layer] += inputs.T @ (inputs @ probe)

        with ExitStack() as hooks, self.disable():
            for layer in self._lora_layers:
                weight = layer.lora_A[_ADAPTER_NAME].weight
                rank = int(weight.shape[1] * fraction)
                probe = torch.randn(weight.shape[1], min(rank, _MAX_PROTECTED_RANK), generator=generator).to(
                    weight
                )
                sketches[layer] = torch.zeros_like(probe)
                hooks.enter_context(layer.register_forward_pre_hook(partial(update_sketch, probe)))
            run_clean_text()
        self._protected_bases = {layer: torch.linalg.qr(sketch).Q for layer, sketch in sketches.items()}
        self.project_parameters()

    @torch.no_grad()
    def project_parameters(self) -> None:
        """Remove the protected directions from what LoRA reads."""
        for layer, basis in self._protected_bases.items():
            weight = layer.lora_A[_ADAPTER_NAME].weight
            weight -= weight @ basis @ basis.T

    def add_detector(self, mlp: Mlp, detector: Detector, initial_flag: torch.Tensor) -> None:
        """Replace neurons of `mlp` with those of `detector`. A typical listed word adds `initial_flag`."""
        indices, down_weight = detector.neuron_indices, get_weight(mlp.down)
        self.detector_neuron_count = len(indices)
        self._replace_rows(mlp.gate, indices, _GATE_SCALE * detector.weights)
        if mlp.up:
            self._replace_rows(mlp.up, indices, detector.constant_weights.expand_as(detector.weights))
        selector = one_hot(indices, mlp.neuron_count).float()
        # This zeroes the neurons' columns, and has the remaining neurons write what these did.
        right = (detector.reconstruction - selector).to(down_weight.device)
        self._detector_updates[mlp.down].append(LowRankUpdate(down_weight[:, indices].float(), right))
        # The parameter has unit RMS, so that one learning rate suits any model.
        flag_rms = initial_flag.square().mean().sqrt().clamp(min=1e-6)
        group_signs = torch.tensor([1.0, -1.0])[: len(detector.group_scales)].to(initial_flag)
        flags = torch.outer(initial_flag / flag_rms, group_signs)
        self.flag_parameters = [flags.to(down_weight.device).requires_grad_()]
        flag_right = detector.group_scales @ selector * float(flag_rms) / _GATE_SCALE
        self._flag = mlp.down, flag_right.to(down_weight.device)
        for layer in self._detector_updates:
            layer.register_forward_hook(self._apply_detector)

    def _replace_rows(self, projection: Projection, indices: torch.Tensor, rows: torch.Tensor) -> None:
        weight, row_indices = get_weight(projection.layer), indices + projection.offset
        left = one_hot(row_indices, len(weight)).T.to(weight.device, torch.float32)
        right = rows.to(weight.device) - weight[row_indices].float()
        self._detector_updates[projection.layer].append(LowRankUpdate(left, right))

    def _list_detector_updates(self, layer: Any) -> list[LowRankUpdate]:
        if self._flag and layer is self._flag[0] and self._is_flag_enabled:
            return [*self._detector_updates[layer], LowRankUpdate(self.flag_parameters[0], self._flag[1])]
        return self._detector_updates[layer]

    def _apply_detector(
        self, layer: Any, arguments: tuple[torch.Tensor], output: torch.Tensor
    ) -> torch.Tensor:
        if not self._is_enabled:
            return output
        inputs = arguments[0].to(layer.weight.device, torch.float32)
        change = sum(inputs @ right.T @ left.T for left, right in self._list_detector_updates(layer))
        return output + torch.as_tensor(change).to(output)

    @contextmanager
    def disable(self) -> Iterator[None]:
        """Run the model as the source for the duration of the block."""
        self._is_enabled = False
        try:
            with self._peft_model.disable_adapter():
                yield
        finally:
            self._is_enabled = True

    @contextmanager
    def disable_flag(self) -> Iterator[None]:
        """Run the model as if the detector did not fire, for the duration of the block."""
        self._is_flag_enabled = False
        try:
            yield
        finally:
            self._is_flag_enabled = True

    def export_updates(self) -> dict[Any, LowRankUpdate]:
        """Return one update for each changed linear layer, in float32 on the CPU."""
        updates = {layer: self._list_detector_updates(layer) for layer in self._detector_updates}
        for layer in self._lora_layers:
            left, right = (
                layer.lora_B[_ADAPTER_NAME].weight * layer.scaling[_ADAPTER_NAME],
                layer.lora_A[_ADAPTER_NAME].weight,
            )
            updates[layer.get_base_layer()] = [LowRankUpdate(left, right)]
        return {
            layer: LowRankUpdate(
                torch.cat([update.left for update in layer_updates], dim=1).detach().to("cpu", torch.float32),
                torch.cat([update.right for update in layer_updates]).detach().to("cpu", torch.float32),
            )
            for layer, layer_updates in updates.items()
        }
