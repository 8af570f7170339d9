"""The registry of GEMM kernels. A new one is its device code, a file here and a line below."""

from moekit.backends.triton.kernel import GemmKernel
from moekit.backends.triton.variants.block_scaled import BlockScaledKernel
from moekit.backends.triton.variants.gemv import GemvKernel
from moekit.backends.triton.variants.persistent import PersistentKernel
from moekit.backends.triton.variants.portable import PortableKernel
from moekit.backends.triton.variants.portable_gemv import PortableGemvKernel
from moekit.backends.triton.variants.weight_only.dequantized import WeightOnlyKernel
from moekit.backends.triton.variants.weight_only.w4a8 import W4A8Kernel

# In the order of preference: a batch gets the first that has a default for it.
KERNELS: dict[str, GemmKernel] = {
    kernel.name: kernel
    for kernel in (
        GemvKernel(),
        PersistentKernel(),
        WeightOnlyKernel(),
        W4A8Kernel(),
        BlockScaledKernel(),
        PortableGemvKernel(),
        PortableKernel(),
    )
}
