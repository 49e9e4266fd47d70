"""One GPU of each architecture, as far as a compiler asks about it."""

from dataclasses import dataclass

from triton.backends.compiler import GPUTarget


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """The fields have the names that `torch.cuda.get_device_properties` gives them."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    max_threads_per_multi_processor: int = 2048
    shared_memory_per_block_optin: int
    total_memory: int
    L2_cache_size: int
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 1 << 16
    warp_size: int = 32
    gcnArchName: str = ""
    """The architecture of a GPU of AMD's."""

    @property
    def capability(self) -> tuple[int, int]:
        return self.major, self.minor

    @property
    def target(self) -> GPUTarget:
        if self.gcnArchName:
            return GPUTarget("hip", self.gcnArchName, self.warp_size)
        return GPUTarget("cuda", 10 * self.major + self.minor, self.warp_size)


GPUS = {
    "sm75": Gpu(
        name="Tesla T4",
        major=7,
        minor=5,
        multi_processor_count=40,
        max_threads_per_multi_processor=1024,
        shared_memory_per_block_optin=64 << 10,
        total_memory=15 << 30,
        L2_cache_size=4 << 20,
    ),
    "sm80": Gpu(
        name="NVIDIA A100-SXM4-80GB",
        major=8,
        minor=0,
        multi_processor_count=108,
        shared_memory_per_block_optin=163 << 10,
        total_memory=80 << 30,
        L2_cache_size=40 << 20,
    ),
    "sm90": Gpu(
        name="NVIDIA H100 80GB HBM3",
        major=9,
        minor=0,
        multi_processor_count=132,
        shared_memory_per_block_optin=227 << 10,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
    ),
    "sm100": Gpu(
        name="NVIDIA B200",
        major=10,
        minor=0,
        multi_processor_count=148,
        shared_memory_per_block_optin=227 << 10,
        total_memory=178 << 30,
        L2_cache_size=126 << 20,
    ),
    "sm120": Gpu(
        name="NVIDIA GeForce RTX 5090",
        major=12,
        minor=0,
        multi_processor_count=170,
        max_threads_per_multi_processor=1536,
        shared_memory_per_block_optin=99 << 10,
        total_memory=32 << 30,
        L2_cache_size=96 << 20,
    ),
    "gfx942": Gpu(
        name="AMD Instinct MI300X",
        major=9,
        minor=4,
        multi_processor_count=304,
        shared_memory_per_block_optin=64 << 10,
        total_memory=192 << 30,
        L2_cache_size=4 << 20,
        warp_size=64,
        gcnArchName="gfx942",
    ),
}
H100 = GPUS["sm90"]
