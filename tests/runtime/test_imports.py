import gc
import weakref

import torch

from stagewise.runtime.imports import importing_libraries


def test_a_model_can_be_collected_after_an_import_that_was_done_already():
    model = torch.nn.Linear(1, 1)
    model.owner = [model]  # a cycle, as between a module and its trainer
    reference = weakref.ref(model)
    with importing_libraries():
        import json  # noqa: F401
    del model
    gc.collect()
    assert reference() is None
