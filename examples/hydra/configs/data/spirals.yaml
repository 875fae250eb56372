_target_: spirals.data.SpiralDataModule
arms: 3
turns: 1.0
sizes: [3072, 512, 1024]
batch_size: 64
num_workers: 0
pin_memory: false
