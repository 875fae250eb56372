"""Finds which of the user's functions refer to an attribute. That reveals what comparing a few steps cannot."""

from collections.abc import Callable

from lightning.pytorch import Trainer

from stagewise.training.lightning.internals import user_objects
from stagewise.user_state.owners import Search, as_owners
from stagewise.user_state.user_code import NamedCode, names_in

_OUTSIDE_TRAINING = ("validation", "test", "predict", "checkpoint", "state_dict", "__init__", "fit_", "train_start")


class Mentions:
    """Searches the code of a trainer's module and callbacks."""

    def __init__(self, trainer: Trainer) -> None:
        code, search = NamedCode(in_data=False), Search()
        search.owners(as_owners(user_objects(trainer), search), code)
        self.functions = [(function.__name__, names_in(function)) for function in code.functions]

    def _directly(self, attribute: str, is_relevant: Callable[[str], bool]) -> bool:
        return any(attribute in names and is_relevant(function) for function, names in self.functions)

    def in_training(self, attribute: str) -> bool:
        """Whether a function refers to it, other than those that only build, save or evaluate the model."""
        return self._directly(attribute, lambda function: not any(word in function for word in _OUTSIDE_TRAINING))

    def in_answers(self, attribute: str) -> bool:
        """Whether `forward`, an evaluation step, or a function that they call refers to it."""
        return not self._callers(attribute).isdisjoint({"forward", "validation_step", "test_step", "predict_step"})

    def in_validation(self, attribute: str) -> bool:
        return self._directly(attribute, lambda function: "validation" in function)

    def at_epochs(self, attribute: str) -> bool:
        """Whether a training epoch's start or end hook, or a function that it calls, refers to it."""
        return any(function.startswith("on_train_epoch") for function in self._callers(attribute))

    def _callers(self, attribute: str) -> set[str]:
        found = {attribute}
        while more := {function for function, names in self.functions if names & found} - found - {"__init__"}:
            found |= more
        return found - {attribute}
