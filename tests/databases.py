"""PyTorch's own databases of ops and modules, as functions with their inputs."""

import warnings

import torch

with torch.backends.__allow_nonbracketed_mutation(), warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
# Importing those forbids setting torch's backend flags, which other tests do.
vars(torch.backends.m)["__allow_nonbracketed_mutation_flag"] = True

ALL_OPS = {
    op.formatted_name: op
    for op in op_db
    if op.supported_dtypes("cpu") & {torch.float32, torch.cfloat, torch.int64}
}
OPS = {
    name: op
    for name, op in ALL_OPS.items()
    if op.supports_autograd and op.supported_backward_dtypes("cpu") & {torch.float32, torch.cfloat}
}
MODULES = {module.formatted_name: module for module in module_db}


def is_dense(tensor):
    return isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided


def op_samples(name):
    op, learns = ALL_OPS[name], name in OPS
    dtypes = op.supported_backward_dtypes("cpu") if learns else op.supported_dtypes("cpu")
    dtype = next(each for each in (torch.float32, torch.cfloat, torch.int64) if each in dtypes)
    for sample in op.sample_inputs("cpu", dtype, requires_grad=learns):
        inputs = (sample.input, *sample.args), sample.kwargs
        yield op.op, inputs
        if op.inplace_variant and op.supports_inplace_autograd and not sample.broadcasts_input:
            yield op.inplace_variant, inputs


def module_samples(name):
    info = MODULES[name]
    for training in (True, False) if info.train_and_eval_differ else (True,):
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
        for sample in info.module_inputs_func(info, **options, training=training):
            if sample.forward_input is not None:
                made, called = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs).train(training)
                yield module, (called.args, called.kwargs)
