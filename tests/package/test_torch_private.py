"""torch's private names stay in one module, and each still does what onepass needs of it.

The names are read from the source, so that one which stops `import onepass` fails its own test.
"""

import ast
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[2]
HOME = ROOT / "python/onepass/_torch_private.py"
OTHERS = sorted({*ROOT.glob("python/**/*.py"), *ROOT.glob("drop_in/ppisp*/*.py")} - {HOME})
# DeepSpeed's mark on a parameter, and onepass's own extension, mark on a model and ends of names.
NOT_TORCHS = {"_hp_mapping", "_C", "_onepass_patch", "_params", "_ppisp_report"}
# transformers' and TRL's, which tests/integrations tries.
NOT_TORCHS |= {"_clip_grad_norm", "_get_grad_norm", "_gradient_checkpointing_func"}
NOT_TORCHS |= {"_ChunkedLogProbFunction"}


def is_private(name):
    return bool(re.fullmatch(r"_[a-zA-Z]\w*", name))


def private_names(source):
    """Attributes, imports, and text that `getattr` or a dict could take."""
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                names += name.split(".")
            case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.]+", text):
                names += text.split(".")
    return set(filter(is_private, names))


def defined_names(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(name, ast.Store()):
                names.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
    return names


def member(module, name):
    return getattr(import_module(module), name)


def is_in_the_source(text, *folders):
    """For what only several ranks could show. The tests with ranks check what it does."""
    distributed = Path(torch.__file__).parent / "distributed"
    files = (path for folder in folders for path in (distributed / folder).rglob("*.py"))
    return any(text.encode() in path.read_bytes() for path in files)


def is_in_fsdp(text):
    return is_in_the_source(text, "fsdp", "_composable")


def new_optimizer():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.5)


def follows(read, register):
    """Whether `read` turns true while a hook is registered."""
    before = bool(read())
    with register(lambda *_: None):
        return not before and bool(read())


def step_hooks(when):
    optimizer = new_optimizer()
    register = getattr(optimizer, f"register_step_{when}_hook")
    return follows(lambda: getattr(optimizer, f"_optimizer_step_{when}_hooks"), register)


def global_hooks(when):
    hooks = member("torch.optim.optimizer", f"_global_optimizer_{when}_hooks")
    register = member("torch.optim.optimizer", f"register_optimizer_step_{when}_hook")
    return follows(lambda: hooks, register)


def forward_hooks():
    module = nn.Identity()
    return follows(lambda: module._forward_hooks, module.register_forward_hook)


def saved_schedule():
    optimizer, schedulers = new_optimizer(), torch.optim.lr_scheduler
    parts = [schedulers.ExponentialLR(optimizer, gamma) for gamma in (0.5, 0.25)]
    return schedulers.SequentialLR(optimizer, parts, [1]).state_dict()


class Hollow(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def hollow():
    return torch.Tensor._make_wrapper_subclass(
        Hollow, (2,), (1,), 0, dtype=torch.half, device="cpu"
    )


def refuses_its_address():
    tensor = torch.ones(2)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    with pytest.raises(RuntimeError, match="data pointer"):
        tensor.data_ptr()
    return True


def skips_the_subclass():
    class Own(torch.Tensor):
        pass

    tensor = torch.ones(1).as_subclass(Own)
    with torch._C.DisableTorchFunctionSubclass():
        return type(tensor + 1) is torch.Tensor


def follows_forward_mode():
    class Look(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            return torch.tensor(is_enabled())

    is_enabled = member("torch.autograd.forward_ad", "_is_fwd_grad_enabled")
    with torch.no_grad():
        return is_enabled() and not Look.apply(torch.ones(1))


def follows_the_profiler():
    profiler = torch.autograd.profiler
    before = profiler._is_profiler_enabled
    with profiler.profile():
        return not before and profiler._is_profiler_enabled


def gets_the_scale():
    class Own(torch.optim.SGD):
        _step_supports_amp_scaling = True

        def step(self):
            return self.grad_scale.item(), self.found_inf.item()

    weight, scaler = nn.Parameter(torch.ones(())), torch.GradScaler("cpu", init_scale=4)
    scaler.scale(weight).backward()
    return scaler.step(Own([weight])) == (4, 0)


def walks_trees():
    trees = import_module("torch.utils._pytree")
    return trees.tree_leaves(trees.tree_map_only(int, str, [1, {"a": 2.0}])) == ["1", 2.0]


def has_dispatch_tools():
    names = "TorchDispatchMode", "return_and_correct_aliasing"
    return all(member("torch.utils._python_dispatch", name) for name in names)


def counts_views():
    tensor = torch.ones(2)
    storage = tensor.untyped_storage()
    alone, view = torch._C._storage_Use_Count(storage._cdata), tensor[1:]
    return (alone, torch._C._storage_Use_Count(view.untyped_storage()._cdata)) == (2, 3)


def marks_a_parameter():
    class Own(torch.Tensor):
        pass

    tensor = torch.ones(1).as_subclass(Own)
    tensor._is_param = True
    return isinstance(tensor, nn.Parameter)


def marks_a_step():
    optimizer = new_optimizer()
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    return optimizer._opt_called


PROBES = {
    "_C": skips_the_subclass,
    "_DDPSinkBackward": lambda: member("torch.nn.parallel.distributed", "_DDPSink"),
    "_is_param": marks_a_parameter,
    "_cdata": counts_views,
    "_storage_Use_Count": counts_views,
    "_opt_called": marks_a_step,
    "_compiled_call_impl": lambda: nn.Identity()._compiled_call_impl is None,
    "_dynamo": lambda: (
        member("torch._dynamo.config", "cache_size_limit") > 0
        and callable(member("torch._dynamo", "maybe_mark_dynamic"))
        and callable(member("torch._dynamo.symbolic_convert", "InstructionTranslator").current_tx)
        and torch._C._dynamo.eval_frame.set_eval_frame(None) is None
    ),
    "_dynamo_marked_constant": lambda: (
        torch.compiler.assume_constant_result(lambda: None)._dynamo_marked_constant
    ),
    "_functorch": lambda: member("torch._functorch.config", "aggressive_recomputation") is False,
    "_inductor": lambda: (
        torch.__version__ < "2.11"
        or member("torch._inductor.config", "triton").mix_order_reduction_non_strict_mode is False
    ),
    "_modules": lambda: list(nn.Sequential(nn.Identity())._modules) == ["0"],
    "_orig_mod": lambda: "_orig_mod" in torch.compile(nn.Identity(), backend="eager")._modules,
    "_compile": lambda: import_module("torch._compile"),
    "_disable_dynamo": lambda: callable(member("torch._compile", "_disable_dynamo")(len)),
    "_forward_hooks": forward_hooks,
    "_fsdp_flattened": lambda: is_in_fsdp('"_fsdp_flattened"'),
    "_global_optimizer_post_hooks": lambda: global_hooks("post"),
    "_global_optimizer_pre_hooks": lambda: global_hooks("pre"),
    "_is_fsdp_managed_module": lambda: is_in_fsdp("._is_fsdp_managed_module = True"),
    "_is_fwd_grad_enabled": follows_forward_mode,
    "_is_profiler_enabled": follows_the_profiler,
    "_last_lr": lambda: saved_schedule()["_last_lr"] == [0.5],
    "_local_tensor": lambda: is_in_the_source("._local_tensor = ", "tensor"),
    "_make_wrapper_subclass": lambda: type(hollow()) is Hollow,
    "_optimizer_step_post_hooks": lambda: step_hooks("post"),
    "_optimizer_step_pre_hooks": lambda: step_hooks("pre"),
    "_parameters": lambda: list(nn.Linear(1, 1)._parameters) == ["weight", "bias"],
    "_pre_backward": lambda: is_in_fsdp("class FSDPState(") and is_in_fsdp("def _pre_backward("),
    "_python_dispatch": has_dispatch_tools,
    "_pytree": walks_trees,
    "_replicate_for_data_parallel": lambda: nn.Identity()._replicate_for_data_parallel(),
    "_schedulers": lambda: [own["gamma"] for own in saved_schedule()["_schedulers"]] == [0.5, 0.25],
    "_set_throw_on_mutable_data_ptr": refuses_its_address,
    "_step_supports_amp_scaling": gets_the_scale,
    "_to_copy": lambda: torch.ops.aten._to_copy.default(torch.ones(1)),
    "_unsafe_view": lambda: torch.ops.aten._unsafe_view.default(torch.ones(1), []),
    "_version": lambda: torch.ones(1).add_(1)._version == torch.ones(1)._version + 1,
}


@pytest.mark.parametrize("name", PROBES)
def test_torch_still_has(name):
    assert PROBES[name](), f"torch {torch.__version__} has changed {name}; mend {HOME.name}"


def test_each_private_name_has_a_probe():
    source = HOME.read_text()
    assert private_names(source) | set(filter(is_private, defined_names(source))) == set(PROBES)


@cache
def own_names():
    names = {path.stem for path in ROOT.glob("python/**/*.py*")}
    return names.union(*(defined_names(path.read_text()) for path in OTHERS)) - set(PROBES)


def foreign_names(source):
    # onepass._C and torch._C share a name.
    torchs = set(re.findall(r"\btorch(?:\.\w+)*?\.(_[a-zA-Z]\w*)", source))
    return private_names(source) - own_names() - NOT_TORCHS | torchs


def test_no_other_module_uses_one():
    found = {str(path.relative_to(ROOT)): foreign_names(path.read_text()) for path in OTHERS}
    assert {path: names for path, names in found.items() if names} == {}, f"move to {HOME.name}"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch._C.Graph()", "_C"),
        ("from torch._dynamo.utils import same", "_dynamo"),
        ("from torch.nn.modules.module import _global_hooks", "_global_hooks"),
        ("tensor._version", "_version"),
        ("self._buffers", "_buffers"),
        ("getattr(tensor, '_base')", "_base"),
    ],
)
def test_a_use_would_be_found(source, name):
    assert foreign_names(source) == {name}


def test_no_class_overrides_a_private_member_of_torchs():
    import onepass

    def subclasses(kind):
        return {kind}.union(*map(subclasses, type.__subclasses__(kind)))

    import_module("onepass.integrations.transformers")
    roots = torch.Tensor, nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    kinds = set().union(*map(subclasses, roots))
    ours = {kind for kind in kinds if kind.__module__.startswith(f"{onepass.__name__}.")}
    assert onepass.optim.AdamW in ours
    for kind in ours:
        bases = [base for base in kind.__mro__ if base.__module__.startswith("torch")]
        shared = {name for base in bases for name in vars(base)} & set(vars(kind))
        assert set(filter(is_private, shared)) == set(), kind


def test_the_bindings_use_none():
    for path in ROOT.glob("bindings/*.cpp"):
        assert re.findall(r'"(_[a-zA-Z]\w*)"', path.read_text()) == [], path
