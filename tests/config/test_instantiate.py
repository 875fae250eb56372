from omegaconf import DictConfig

from stagewise.config.instantiate import build, build_callable


def test_each_object_gets_a_writable_copy_of_a_nested_mapping():
    spec = {"_target_": "types.SimpleNamespace", "cfg": {"inner": {"lr": 1}, "text": "${kept}"}}
    first, second = build(spec), build(spec)
    first.cfg.inner.lr = first.cfg.added = 2
    assert isinstance(first.cfg, DictConfig)
    assert second.cfg.text == "${kept}"
    assert (second.cfg.inner.lr, spec["cfg"]["inner"]["lr"]) == (1, 1)


def test_nested_targets_are_built_and_get_what_they_take_of_the_offer():
    inner = {"_target_": "toys.Points"}
    built = build({"_target_": "torch.utils.data.ConcatDataset", "_args_": [[inner, inner]]}, offered={"split": "test"})
    assert len(built) == 14


def test_a_function_that_lacks_arguments_is_the_thing_to_call():
    assert build_callable({"_target_": "textwrap.indent", "prefix": ">"})("a") == ">a"
