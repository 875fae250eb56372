"""What the tests of whole-batch losses and of post-training train."""

from harness import config

WHOLE = config(
    model={"_target_": "aims.TwoTowers"},
    data={"_target_": "toys.Points", "noise": 0, "count": 48},
    loader={"batch_size": 12, "micro_batch_size": 2, "shuffle": False},
    loss="aims.Contrastive",
    callbacks=["toys.Saboteur"],
    optimizer={"_target_": "torch.optim.SGD", "lr": 0.1},
    stages=[{"name": "a", "steps": 4}],
)
NOISY = config(WHOLE, model={"_target_": "aims.TwoTowers", "dropout": 0.3, "norm": True}, checkpoint={"every_steps": 2})

TOKENIZER = {"_target_": "chatting.tokenizer"}
LORA = {"_target_": "peft.LoraConfig", "r": 2, "target_modules": "all-linear"}
DPO = {"_target_": "stagewise.DPO", "beta": 0.5}
GRPO = {
    "_target_": "stagewise.GRPO",
    "rewards": ["chatting.digits"],
    "generations": 4,
    "max_new_tokens": 6,
    "beta": 0.1,
}
CHAT = config(
    model={"_target_": "chatting.model"},
    data={"_target_": "chatting.sums", "splits": {"test": None}},
    loader={"batch_size": 4, "collate": {"_target_": "stagewise.Chat", "tokenizer": TOKENIZER}},
    loss=None,
    stages=[{"name": "a", "steps": 6}],
)
