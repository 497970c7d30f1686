"""A Triton model repository on disk."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from control_plane.errors import BadInput, brief, suggest
from control_plane.files import write_atomically
from control_plane.model_contract.manifest import LABELS_FILE, MANIFEST_FILE, ONNX_FILE, ImageShape, Manifest
from control_plane.triton.callees import (
    CALLEES_PARAMETER,
    BlsCalls,
    bls_calls,
    declared_callees,
    in_call_order,
)
from control_plane.triton.configs import (
    CONFIG_FILE,
    ENCODER_CALLERS,
    Engine,
    ModelConfig,
    engine_of,
    parameter,
    parse_config,
    read_config,
)
from control_plane.triton.layout import layout_fault

DEFAULT_ROOT = Path("model_repository")
DEFAULT_OUTPUT = Path("headway-results")
PROFILE_PATH = "profiles/profile.json"
DEFAULT_MODELS = ("chat", "embed")
_TEMPLATES = {
    Engine.DECODER: "chat",
    Engine.EMBEDDER: "embed",
    Engine.RERANKER: "rerank",
    Engine.TRANSCRIBER: "transcribe",
}
# The labels lie with the weights, so that one export replaces both at once.
_CLASSIFIER_CONFIG = """\
# An image classifier: resized and normalized pixels to a logit for each label.
backend: "onnxruntime"
max_batch_size: 32
dynamic_batching {{}}
instance_group [{{ count: 1 }}]

input [{{ name: "pixel_values" data_type: TYPE_FP32 dims: {pixels} }}]
output [{{ name: "logits" data_type: TYPE_FP32 dims: [{labels}] label_filename: "1/{labels_file}" }}]

parameters {{ key: "engine" value {{ string_value: "image_classifier" }} }}
parameters {{ key: "checkpoint" value {{ string_value: {checkpoint} }} }}
"""


def bundled_root() -> Path:
    package = Path(__file__).resolve().parent.parent
    in_a_wheel = package / "bundled"
    return in_a_wheel if in_a_wheel.is_dir() else package.parent / DEFAULT_ROOT


def lay_out_bundled(root: Path) -> None:
    """Copies the bundled configs and code, without weights, to a folder that is absent or empty."""
    draft = root.with_name(f".{root.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    for file in (*bundled_root().glob(f"*/{CONFIG_FILE}"), *bundled_root().glob("*/1/model.py")):
        write_atomically(draft / file.relative_to(bundled_root()), file.read_text())
    draft.rename(root)


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    @classmethod
    def open(cls, root: Path | None, *, create: bool = False) -> "Repository":
        """With no root, the default one, which is laid out on first use."""
        if root is None:
            root = DEFAULT_ROOT
            if not root.exists() or (root.is_dir() and not any(root.iterdir())):
                lay_out_bundled(root.resolve())
        elif create and not root.exists():
            root.mkdir(parents=True)
        if not root.is_dir():
            raise BadInput(f"the repository {root} is not a folder; check --repository")
        return cls(root)

    def models(self) -> list[str]:
        return sorted(
            folder.name
            for folder in self.root.iterdir()
            if folder.is_dir()
            and not folder.name.startswith(".")
            and ((folder / CONFIG_FILE).exists() or any(child.name.isdecimal() for child in folder.iterdir()))
        )

    def default_models(self) -> list[str]:
        """The bundled models that are here, and that are made ready without being asked for."""
        return [model for model in DEFAULT_MODELS if model in self.models() and engine_of(self.config(model))]

    def ready_models(self, warn: Callable[[str], None]) -> list[str]:
        """Those that can be tried without an export."""
        return [
            model for model in self.readable(self.models(), warn) if not self.needs_export(self.owner(model))
        ]

    def readable(self, models: Iterable[str], warn: Callable[[str], None]) -> list[str]:
        """Those whose configs parse, and name no encoder that is absent."""
        readable = []
        for model in models:
            try:
                self.weights_folder(model)
                readable.append(model)
            except BadInput as error:
                warn(f"warning: {error}; serving without '{model}'")
        return readable

    def require(self, models: Iterable[str]) -> None:
        known = self.models()
        for model in models:
            if model not in known:
                raise BadInput(f"{self.root} has no model {brief(model)}: {self._why_absent(model)}")

    def _why_absent(self, model: str) -> str:
        folder = next((path for path in self.root.iterdir() if path.name == model and path.is_dir()), None)
        return (folder and layout_fault(folder, None)) or suggest(model, self.models())

    def config(self, model: str, config_name: str | None = None) -> ModelConfig:
        """The config that Triton would select under that name."""
        path = self.root / model / CONFIG_FILE
        if config_name and self.tuned_path(model, config_name).exists():
            path = self.tuned_path(model, config_name)
            # Triton would load it, and serve a model without inputs.
            if not (config := read_config(path)).ByteSize():
                raise BadInput(f"{path} is empty: delete it, or tune again with --fresh")
            return config
        return read_config(path) if path.exists() else parse_config("", path)

    def tuned_path(self, model: str, config_name: str) -> Path:
        return self.root / model / "configs" / f"{config_name}.pbtxt"

    def tuned_configs(self, model: str, name: str) -> dict[str, ModelConfig]:
        """What a tune wrote under that name, for the models that this one calls and then for itself."""
        if not (path := self.tuned_path(model, name)).is_file():
            raise BadInput(
                f"there is no {path}: tune '{model}' for '{name}' first, or give --repository or --file"
            )
        parts = in_call_order([model], lambda part: declared_callees(self.config(part, name)))
        return {part: self.config(part, name) for part in parts if self.tuned_path(part, name).is_file()}

    def with_dependencies(
        self, models: Iterable[str], config_name: str | None = None, *, bls: bool = True
    ) -> list[str]:
        """The models and all that they call, at any depth, each after those that it calls.

        Without `bls`, only what configs declare: an ensemble's members, and encoders. Those must exist.
        """
        self.require(models := list(models))
        known = self.models()

        def declared(model: str) -> list[str]:
            callees = declared_callees(self.config(model, config_name))
            if absent := next((callee for callee in callees if callee not in known), None):
                raise BadInput(
                    f"'{model}' calls {brief(absent)}, but {self.root} has no model of that name: "
                    f"{self._why_absent(absent)}"
                )
            return callees

        ordered = in_call_order(models, declared)
        return in_call_order(models, lambda model: self.callees(model, config_name)) if bls else ordered

    def callees(self, model: str, config_name: str | None = None) -> list[str]:
        """The models here that this one calls itself. A broken config is left for its load to report."""
        try:
            declared = declared_callees(self.config(model, config_name))
            called = (*declared, *self._bls_calls(model, config_name).models)
        except BadInput:
            return []
        known = self.models()
        return [callee for callee in called if callee in known]

    def callee_warnings(self, model: str, config_name: str | None = None) -> list[str]:
        """Of the calls in a Python model's code that `callees` cannot answer for."""
        calls = self._bls_calls(model, config_name)
        warnings = [
            f"'{model}' calls {brief(absent)}, which the repository lacks: {self._why_absent(absent)}"
            for absent in calls.absent
        ]
        if calls.unresolved:
            warnings.append(
                f"'{model}' calls models whose names its files do not show: "
                f"list them in a `{CALLEES_PARAMETER}` parameter of its config"
            )
        return warnings

    def _bls_calls(self, model: str, config_name: str | None) -> BlsCalls:
        return bls_calls(self.root / model, self.config(model, config_name), self.models())

    def members(
        self, model: str, config_name: str | None = None, config: ModelConfig | None = None
    ) -> list[str]:
        """Those that Triton loads with an ensemble, at any depth. `config` stands in for the model's file."""

        def steps(name: str) -> list[str]:
            try:
                own = config if name == model and config is not None else self.config(name, config_name)
            except BadInput:
                return []
            return [step.model_name for step in own.ensemble_scheduling.step]

        return in_call_order([model], steps)[:-1]

    def load_fault(
        self, model: str, config_name: str | None = None, config: ModelConfig | None = None
    ) -> str | None:
        """What is wrong with the files of a model, or of a member that Triton would load with it."""

        def selected(name: str) -> ModelConfig | None:
            if name == model and config is not None:
                return config
            is_tuned = config_name and self.tuned_path(name, config_name).exists()
            has_config = is_tuned or (self.root / name / CONFIG_FILE).exists()
            return self.config(name, config_name) if has_config else None

        for name in (*self.members(model, config_name, config), model):
            # Triton judges a config that does not parse here, since it may know newer fields.
            with contextlib.suppress(BadInput):
                if (self.root / name).is_dir() and (fault := layout_fault(self.root / name, selected(name))):
                    return fault
        return None

    def owner(self, model: str) -> str:
        """The model whose export makes this one: an encoder's caller, or else itself."""
        for name in self.models():
            # Another model's broken config is not this one's trouble.
            with contextlib.suppress(BadInput):
                if parameter(self.config(name), "encoder") == model:
                    return name
        return model

    def weights_folder(self, model: str) -> Path:
        config = self.config(model)
        holder = parameter(config, "encoder") if engine_of(config) in ENCODER_CALLERS else model
        self.require([holder])
        return self.root / holder / "1"

    def needs_export(self, model: str) -> bool:
        if engine_of(self.config(model)) is None:
            return False
        return not all((self.weights_folder(model) / name).exists() for name in (ONNX_FILE, MANIFEST_FILE))

    def manifest(self, model: str) -> Manifest:
        return Manifest.read(self.weights_folder(model))

    def add_model(self, model: str, engine: Engine, checkpoint: str) -> None:
        """Creates a model, without weights, after the pattern of the bundled one."""
        template = bundled_root() / _TEMPLATES[engine]
        text = (template / CONFIG_FILE).read_text()
        pattern = parse_config(text, template)
        values = {"checkpoint": checkpoint}
        if engine in ENCODER_CALLERS:
            values["encoder"] = encoder = f"{model}_encoder"
            encoder_text = (bundled_root() / parameter(pattern, "encoder") / CONFIG_FILE).read_text()
            if encoder not in self.models():
                write_atomically(self.root / encoder / CONFIG_FILE, encoder_text)
            elif (
                self.config(encoder) != parse_config(encoder_text, template)
                or (self.root / encoder / "1").exists()
            ):
                raise BadInput(f"'{model}' needs the name '{encoder}', which is taken: use another --name")
        # Replaced as text, which keeps the comments. A JSON string is a valid protobuf one.
        for key, value in values.items():
            text = text.replace(f'"{parameter(pattern, key)}"', json.dumps(value, ensure_ascii=False))
        write_atomically(self.root / model / CONFIG_FILE, text)
        write_atomically(self.root / model / "1/model.py", (template / "1/model.py").read_text())

    def add_classifier(self, model: str, shape: ImageShape, checkpoint: str) -> None:
        """Creates an image classifier, without weights. None is bundled, since each has its own shape."""
        text = _CLASSIFIER_CONFIG.format(
            pixels=shape.pixel_dims,
            labels=shape.labels,
            labels_file=LABELS_FILE,
            checkpoint=json.dumps(checkpoint, ensure_ascii=False),
        )
        write_atomically(self.root / model / CONFIG_FILE, text)
