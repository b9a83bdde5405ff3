"""Device selection, mixed precision and memory management."""

import ctypes
import gc
import os
import platform
import re
import sys
import warnings
from functools import cache

import torch

from trainables.gpu_requirements import GPU_REQUIREMENTS


def _has_kernels(device_index: int) -> bool:
    """A binary (sm_XY) runs on X.Y and later minor versions, and PTX (compute_XY) on all later."""
    if torch.version.hip:
        return True
    capability = torch.cuda.get_device_capability(device_index)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return any(
        (int(major), int(minor)) <= capability
        and (target_type == "compute" or int(major) == capability[0])
        for target_type, major, minor in targets
    )


@cache
def _warn_once(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def find_usable_gpus() -> list[int]:
    """Return the indices of the GPUs that torch can run on. It allocates no GPU memory."""
    # torch's own warning advises a CUDA 12.6 build, which is not published for this version.
    with warnings.catch_warnings(action="ignore"):
        gpu_count, driver_works = torch.cuda.device_count(), torch.cuda.is_available()
        indices = [index for index in range(gpu_count) if driver_works and _has_kernels(index)]
    if gpu_count and not indices:
        cause = (
            f"has no kernels for the {torch.cuda.get_device_name(0)}"
            if driver_works
            else f"cannot initialize CUDA {torch.version.cuda} with this machine's driver"
        )
        _warn_once(f"torch {torch.__version__} {cause}, so the CPU is used. {GPU_REQUIREMENTS}")
    return indices


def select_device() -> torch.device:
    """Return the first GPU if it is usable, or else the CPU."""
    if 0 not in find_usable_gpus():
        return torch.device("cpu")
    # Without a workspace limit, cuDNN benchmarking may take the memory that concurrent runs need.
    os.environ.setdefault("CUDNN_CONV_WSCAP_DBG", "1024")  # MiB
    return torch.device("cuda")


def reset_gpu_memory_stats() -> None:
    """Release cached memory and reset the peak, to exclude setup and earlier runs from it."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def get_gpu_memory_usage(device: torch.device) -> tuple[int, int] | None:
    """Return the peak reserved bytes and the total bytes of a GPU, or None for the CPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.max_memory_reserved(), torch.cuda.get_device_properties(device).total_memory


def resolve_precision(setting: str, device: torch.device) -> str:
    """Resolve 'auto' to bfloat16 if `device` supports it natively. Emulation is slower."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        cpu = torch.cpu.get_capabilities()
        # If a virtual machine hides AMX, a Xeon's AVX-512 BF16 runs at half the speed of float32.
        is_native = bool(cpu.get("amx_bf16" if "Intel" in cpu["cpu_name"] else "avx512_bf16"))
    return "bfloat16" if is_native else "float32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the mixed precision context for `precision`, which is 'bfloat16' or 'float32'."""
    # Cached weight casts would be stale after the first of several updates in one step.
    return torch.autocast(
        device.type, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=False
    )


@cache
def disable_malloc_trim() -> None:
    """Stop glibc from unmapping buffers after each step: the page faults can double its time."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)  # never trim
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)


def release_free_memory() -> None:
    """Return unused host and GPU memory to the system."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
