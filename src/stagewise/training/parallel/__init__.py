"""The processes that train a stage together, and how the model is replicated or sharded among them."""
