"""Compiles a kernel to PTX with no GPU, and finds the assembler for it."""

import tempfile
from types import FunctionType, SimpleNamespace
from typing import Any

from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.backends.nvidia import compiler as nvidia
from triton.compiler import ASTSource

from millihenry.codegen.pipelines import refills_too_soon
from millihenry.codegen.ptx import with_synchronous_dots
from millihenry.codegen.shuffles import may_misplace_bytes, with_wide_conversions
from millihenry.runtime.artifact import Build
from millihenry.runtime.source import execute
from millihenry.runtime.triton_private.patches import SIGNED_ZEROS, patched


def compile_to_ptx(build: Build) -> tuple[str, int, tuple[tuple[int, ...], ...]]:
    """PTX, the shared bytes that it needs, and its tensor maps.

    These are the stages of `triton.compile`, less its disk cache, whose key is a hash of Triton's whole installation.
    """
    kernel = build.kernel
    target = GPUTarget("cuda", build.capability, 32)
    backend = nvidia.CUDABackend(target)
    exact = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
    version = nvidia.ptx_get_version(_ptxas(build.capability).version)
    options = backend.parse_options(
        {"num_warps": kernel.warps, "debug": kernel.asserts, "ptx_version": version, **exact}
    )
    aligned = [n for n, parameter in enumerate(kernel.parameters) if build.aligned and parameter.multiple_of_16]
    metadata, stages = {"target": target, **vars(options)}, dict[str, Any]()
    backend.add_stages(stages, options, Language.TRITON)
    context = ir.context()

    def triton_ir() -> Any:
        with patched(SIGNED_ZEROS):
            ir.load_dialects(context)
            backend.load_dialects(context)
            source = ASTSource(
                execute(kernel.source, "kernel", {})[kernel.name],
                {parameter.name: parameter.type for parameter in kernel.parameters},
                attrs={(n,): [["tt.divisibility", 16]] for n in aligned},
            )
            module = source.make_ir(
                target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
            )
        return stages["ttir"](module, metadata)

    def ptx_of(module: Any) -> str:
        return stages["ptx"](stages["llir"](module, metadata), metadata)

    module = triton_ir()
    try:
        module = stages["ttgir"](module, metadata)
    except RuntimeError:
        module = _keeping_conversions()(triton_ir(), metadata, options, build.capability)
    ttgir = module.str_nodebug()
    if may_misplace_bytes(ptx := ptx_of(module)):
        ptx = ptx_of(_parsed(with_wide_conversions(ttgir), context))
    if metadata["global_scratch_size"] or metadata["profile_scratch_size"] or metadata["num_warps"] != kernel.warps:
        raise NotImplementedError(f"{kernel.name} needs scratch memory or extra warps, which a launch does not give")
    maps = tuple((each["swizzle"], *each["block_size"]) for each in metadata.get("tensordesc_meta") or ())
    races = "tl.dot" in kernel.source and refills_too_soon(ttgir)
    return with_synchronous_dots(ptx) if races else ptx, metadata["shared"], maps


def _keeping_conversions() -> Any:
    """The stage `ttgir`, less the pass that removes conversions of layout: Triton 3.6's can leave invalid IR.

    It is a copy with other globals, since a patch would change what other threads build meanwhile.
    """
    passes = SimpleNamespace(**vars(nvidia.passes))
    passes.ttgpuir = SimpleNamespace(**vars(passes.ttgpuir) | {"add_remove_layout_conversions": lambda *_: None})
    return FunctionType(nvidia.CUDABackend.make_ttgir.__code__, vars(nvidia) | {"passes": passes})


def _parsed(text: str, context: Any) -> Any:
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        module = ir.parse_mlir_module(file.name, context)
    module.context = context
    return module


def assembler(capability: int) -> list[str]:
    """The command, with the flags that Triton gives it."""
    ptxas = _ptxas(capability)
    workaround = ["--regAllocOptLevel=2"] * ptxas.version.startswith("13.")  # Triton 3.8's, for a bug in those versions
    return [ptxas.path, f"--gpu-name={nvidia.sm_arch_from_capability(capability)}", "--fmad=false", *workaround]


def _ptxas(capability: int) -> Any:
    """Triton's own copy, whose faults we know. Once Inductor has compiled, TRITON_PTXAS_PATH names another."""
    setting = vars(knobs.nvidia_knobs)["ptxas_blackwell" if capability >= 100 else "ptxas"]
    return knobs.NvidiaTool.from_path(setting.default_path) or setting.get()
