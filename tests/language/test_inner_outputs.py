import pytest
import torch

import layerwise
import stagewise
from harness import config, evaluate, train_through

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["HiddenStates", "router_logits"])
def test_a_model_whose_inner_outputs_are_used_resumes_hands_off_and_validates_as_a_plain_loop(name):
    model, batch = getattr(layerwise, name)(), torch.utils.data.default_collate(layerwise.rows())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    def loss():
        output = model(**batch)
        return getattr(output, "loss", output)

    for _ in range(6):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    chosen = config(
        model=f"layerwise.{name}",
        data={"_target_": "layerwise.rows", "splits": {"test": None}},
        loader={"shuffle": False},
        loss=None,
        optimizer={"_target_": "torch.optim.SGD", "lr": 0.02},
        stages=[{"name": "a", "steps": 4}, {"name": "b", "steps": 2}],
        checkpoint={"every_steps": 2},
    )
    folder = train_through(chosen, "on_train_batch_start 3 crash")
    torch.testing.assert_close(stagewise.read_weights(folder.checkpoint), dict(model.state_dict()), rtol=0, atol=0)
    assert evaluate(chosen)["metrics"]["loss"] == pytest.approx(loss().item())
