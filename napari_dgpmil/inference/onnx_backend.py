"""The CPU backend. It runs a model's exported graphs, and never imports torch."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from napari_dgpmil.models import Model, ModelError
from napari_dgpmil.models.outputs import EMPTY_MASK_LOGIT, MASK_GATE_LOGIT, EncoderOutput, Prediction
from napari_dgpmil.models.schema import GRAPH_VALUES
from napari_dgpmil.progress import ProgressCallback, report_progress

from .devices import get_thread_count

type NamedArrays = dict[str, np.ndarray]


class OnnxStage:
    """Runs `graph`, an exported module of `nn.stages`, on the calling thread."""

    def __init__(self, graph: bytes) -> None:
        import onnxruntime  # The package's __init__ has turned its telemetry off.

        onnxruntime.disable_telemetry_events()  # For Windows builds that ignore the environment variable.
        options = onnxruntime.SessionOptions()
        # One slab on each core is faster than all cores on one batch: it stays in cache, and no thread waits.
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # It saves no time, and takes 10 MB more on each core.
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._input_names, self._output_names = (
            {value.name: GRAPH_VALUES.get(value.name, value.name) for value in values}
            for values in (self._session.get_inputs(), self._session.get_outputs())
        )

    def run(self, values: NamedArrays) -> NamedArrays:
        """Return the graph's outputs by name, and remove its inputs from `values`."""
        inputs = {stored_name: values.pop(name) for stored_name, name in self._input_names.items()}
        return dict(zip(self._output_names.values(), self._session.run(None, inputs), strict=True))


class OnnxBackend:
    """The `Backend` that runs the graphs of `model`."""

    device = "cpu"

    def __init__(self, model: Model) -> None:
        try:
            self._stages = {name: OnnxStage(graph) for name, graph in model.graphs.items()}
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise ModelError(f"The model {model.label} holds a graph that cannot be run: {error}") from error

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array

    def encode(
        self, pixels: np.ndarray, progress_callback: ProgressCallback | None = None, *, with_masks: bool = True
    ) -> EncoderOutput:
        pool, slabs = ThreadPoolExecutor(get_thread_count()), []
        try:
            for slab in pool.map(partial(self._encode_slab, with_masks=with_masks), pixels):
                slabs.append(slab)
                report_progress(progress_callback, len(slabs), len(pixels))
        finally:
            pool.shutdown(cancel_futures=True)
        return EncoderOutput.concatenate(slabs, self.device)

    def predict(self, encoder_output: EncoderOutput, positions_mm: np.ndarray) -> Prediction:
        outputs = self._stages["head"].run(encoder_output.get_scan_inputs(positions_mm))
        return Prediction(**outputs, device=self.device, cautions=encoder_output.cautions)

    def _encode_slab(self, image: np.ndarray, with_masks: bool) -> NamedArrays:
        outputs = self._stages["encoder"].run({"pixels": image[None]})
        if with_masks and "decoder" in self._stages:
            if outputs["logits"][0, 0] >= MASK_GATE_LOGIT:
                outputs |= self._stages["decoder"].run(outputs)
            else:
                outputs["mask_logits"] = np.full_like(image[:1, ::2, ::2], EMPTY_MASK_LOGIT, np.float32)
        return {name: array for name, array in outputs.items() if name in EncoderOutput.__dataclass_fields__}
