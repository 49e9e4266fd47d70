"""The spec's keys, types and defaults. It imports no torch, so that a mistake is reported at once."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

Share = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[list[Share], Field(min_length=2, max_length=2)]
Text = Annotated[str, Field(min_length=1)]
Code = Annotated[str, Field(pattern=r"^.+:\w+$")]

MAX_ROWS = MAX_SEQ_LEN = 1 << 24

_Rung = Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]
Ramp = Annotated[list[_Rung], Field(min_length=1, max_length=64)]

RUN_LENGTHS = ("steps", "tokens", "epochs")
BATCH_SIZES = ("batch", "batch_tokens")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


class RopeScalingSpec(Section):
    factor: PositiveFloat = 8.0
    low: PositiveFloat = 1.0
    high: PositiveFloat | None = None
    context: PositiveInt = 8192
    kind: Literal["llama3", "linear", "yarn"] = "llama3"
    amplitude: PositiveFloat | None = None


class ModelSpec(Section):
    name: Text | None = None
    weights: Text | None = None
    base: Text | None = None
    layers: PositiveInt | None = None
    width: PositiveInt | None = None
    heads: PositiveInt | None = None
    kv_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    ffn: PositiveInt | None = None
    vocab: PositiveInt | None = None
    context: PositiveInt | None = None
    tie: bool | None = None
    dropout: Share | None = None
    norm_eps: PositiveFloat | None = None
    rope_base: PositiveFloat | None = None
    rope_scaling: RopeScalingSpec | None = None
    window: PositiveInt | None = None
    global_layers: list[NonNegativeInt] | None = None
    qkv_bias: bool | None = None
    qk_norm: bool | None = None
    embed_std: PositiveFloat | None = None
    zero_init: bool | None = None
    experts: PositiveInt | None = None
    experts_per_token: PositiveInt | None = None
    expert_ffn: PositiveInt | None = None
    shared_experts: NonNegativeInt | None = None
    dense_layers: list[NonNegativeInt] | None = None
    router: Literal["softmax", "sigmoid"] | None = None
    expert_groups: PositiveInt | None = None
    groups_per_token: PositiveInt | None = None
    normalize_gates: bool | None = None
    gate_scale: PositiveFloat | None = None
    balance: NonNegativeFloat | None = None
    bias_rate: NonNegativeFloat | None = None
    classes: Annotated[list[Text], Field(min_length=2)] | None = None
    settings: dict[str, Any] | None = None


class LoraSpec(Section):
    rank: Annotated[int, Field(gt=0, le=1 << 16)] | None = None
    alpha: PositiveFloat | None = None
    dropout: Share | None = None
    targets: Annotated[list[Text], Field(min_length=1)] | None = None
    weights: Text | None = None


class DpoSpec(Section):
    beta: PositiveFloat = 0.1


class ObjectiveSpec(Section):
    name: Code
    settings: dict[str, Any] = {}


class WeightedSource(Section):
    path: Text
    weight: PositiveFloat = 1.0


Sources = Text | Annotated[list[Text], Field(min_length=1)] | Annotated[list[WeightedSource], Field(min_length=1)]


class DataSpec(Section):
    train: Sources
    valid: Sources | Annotated[float, Field(gt=0, lt=1)] | None = None
    tokenizer: Text | None = None
    seq_len: Annotated[int, Field(gt=0, le=MAX_SEQ_LEN)] = 256
    shuffle: bool = True
    pack: bool = True
    classify: bool | None = None
    columns: dict[str, Text] = {}
    ignore: list[Text] = []
    template: Text | None = None
    template_arguments: dict[str, Any] = {}
    bos: bool | None = None


class TrainSpec(Section):
    steps: PositiveInt | None = None
    tokens: PositiveInt | PositiveFloat | None = None
    epochs: PositiveInt | PositiveFloat | None = None
    stop_at: PositiveInt | None = None
    batch: Annotated[int, Field(gt=0, le=MAX_ROWS)] | Ramp | None = None
    batch_tokens: PositiveInt | None = None
    microbatch: PositiveInt | None = None
    overfit: bool = False
    trainable: list[str] = ["*"]
    precision: Literal["auto", "fp32", "bf16", "bf16-pure", "fp16", "fp8"] = "auto"
    remat: Literal["none", "selective", "full"] = "none"
    compile: bool | Text = True
    cuda_graphs: bool | Literal["auto"] = "auto"
    device: Text = "auto"
    check_memory: bool = True
    max_skips: PositiveInt = 20
    timeout: PositiveFloat = 1800.0
    restarts: NonNegativeInt = 0


class GroupSpec(Section):
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    betas: Betas | None = None
    eps: PositiveFloat | None = None


class OptimizerSpec(Section):
    name: Text = "adamw"
    lr: NonNegativeFloat = 3e-4
    betas: Betas | None = None
    eps: PositiveFloat | None = None
    delta: PositiveFloat | None = None
    momentum: Share | None = None
    weight_decay: NonNegativeFloat = 0.1
    no_decay: list[str] = ["*norm*", "*bias", "<vectors>"]
    clip: NonNegativeFloat = 1.0
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "cosine"
    warmup: NonNegativeInt | Share = 0
    cooldown: Annotated[float, Field(gt=0, le=1)] | None = None
    floor: Share | None = None
    groups: dict[str, GroupSpec] | None = None
    settings: dict[str, Any] | None = None


class MeshSpec(Section):
    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1


class ShardingSpec(Section):
    zero1: bool = False
    sequence_parallel: bool = True
    rules: dict[str, str] = {}
    tensors: dict[str, list[str]] = {}
    reshard: bool | None = None


class PipelineSpec(Section):
    schedule: Literal["1f1b", "gpipe", "interleaved", "zero-bubble"] = "1f1b"
    chunks: PositiveInt = 1


class CheckpointSpec(Section):
    every: NonNegativeInt | Literal["epoch"] = 500
    keep: NonNegativeInt = 3
    best: bool = True
    resume: Literal["latest", "never"] | PositiveInt = "latest"
    start: Text | None = None
    _keep_was_given: bool = False
    """Whether `keep` was given on the command line, in which case it applies to existing checkpoints too."""


class EvalSpec(Section):
    every: NonNegativeInt | Literal["epoch"] = 100
    rows: PositiveInt | None = None
    patience: PositiveInt | None = None
    prompts: list[str] = []
    max_tokens: Annotated[int, Field(gt=0, le=1 << 20)] = 64
    temperature: NonNegativeFloat = 0.0


class LogSpec(Section):
    every: PositiveInt = 10
    norms: bool = False
    tensorboard: bool = False
    wandb: Text | None = None
    peak_tflops: PositiveFloat | None = None


class ProfileSpec(Section):
    wait: NonNegativeInt = 2
    warmup: NonNegativeInt = 1
    active: PositiveInt = 3
    repeat: PositiveInt = 1
    ranks: list[NonNegativeInt] = [0]
    shapes: bool = False
    memory: bool = False
    stack: bool = False
    flops: bool = False
    top: NonNegativeInt = 12
    nsight: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None


class HooksSpec(Section):
    step: Code | None = None
    eval: Code | None = None
    checkpoint: Code | None = None


class Spec(Section):
    seed: int = 0
    out: Text
    model: ModelSpec
    lora: LoraSpec | None = None
    dpo: DpoSpec | None = None
    objective: ObjectiveSpec | None = None
    data: DataSpec
    train: TrainSpec
    optimizer: OptimizerSpec = Field(default_factory=OptimizerSpec)
    mesh: MeshSpec | Literal["auto"] = Field(default_factory=lambda: MeshSpec(fsdp=-1))
    sharding: ShardingSpec = Field(default_factory=ShardingSpec)
    pipeline: PipelineSpec = Field(default_factory=PipelineSpec)
    checkpoint: CheckpointSpec = Field(default_factory=CheckpointSpec)
    eval: EvalSpec = Field(default_factory=EvalSpec)
    log: LogSpec = Field(default_factory=LogSpec)
    hooks: HooksSpec | None = None
    profile: ProfileSpec | None = None
