"""NVIDIA's GPUs."""

from collections.abc import Mapping

from compiler.backends.cuda import nvrtc
from compiler.placement import Device, Unavailable
from compiler.target.devices import CudaAttrs


class Cuda(Device):
    driver, runtime_files, source_suffix = "libcuda.so.1", ("cuda.c",), "cu"

    @property
    def arch(self) -> str:
        assert isinstance(self.target.attrs, CudaAttrs)
        return self.target.attrs.arch

    @classmethod
    def require_installed(cls) -> None:
        nvrtc.archs()

    def require_tools(self) -> None:
        if self.arch not in (known := nvrtc.archs()):
            raise Unavailable(f"The installed NVRTC cannot build for {self.arch}. It knows {', '.join(known)}.")

    def images(self, source: str) -> Mapping[str, bytes]:
        """The cubin runs on cards of the arch's generation. For later ones, the driver compiles the PTX."""
        built = nvrtc.build(source, self.arch)
        return {"cubin": built.cubin, "ptx": built.ptx}
