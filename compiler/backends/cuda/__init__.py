"""NVIDIA's GPUs."""

from collections.abc import Mapping

from compiler.backends.cuda import nvrtc
from compiler.backends.triton import building
from compiler.codegen.device import DeviceKernel
from compiler.codegen.triton import TritonKernel
from compiler.placement import Device, Unavailable
from compiler.placement.device import KernelModule
from compiler.target.devices import CudaAttrs


class Cuda(Device):
    driver, runtime_files, source_suffix = "libcuda.so.1", ("cuda.c",), "cu"
    has_addresses = True

    @property
    def attrs(self) -> CudaAttrs:
        assert isinstance(self.target.attrs, CudaAttrs)
        return self.target.attrs

    @property
    def arch(self) -> str:
        return self.attrs.arch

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

    def modules(self, source: str, kernels: Mapping[str, DeviceKernel]) -> list[KernelModule]:
        """Each of Triton's kernels is a module of its own."""
        tiled = {name: kernel for name, kernel in kernels.items() if isinstance(kernel, TritonKernel)}
        own = {name: kernel for name, kernel in kernels.items() if name not in tiled}
        modules = super().modules(source, own) if own else []
        for name, built in building.build(tiled, self.attrs).items():
            images = {"cubin": built.cubin, "ptx": built.ptx}
            modules.append(
                KernelModule(f"{self.name}.{name}", [name], ("py", tiled[name].text), images, built.shared_bytes)
            )
        return modules
