"""How a global batch divides among processes and accumulation passes."""


def micro_batch_problem(batch_size: int, micro_batch_size: int | None, processes: int) -> str | None:
    """Why `batch_size` does not divide, and the nearest values that do; None if it does."""
    unit = (micro_batch_size or 1) * processes
    if batch_size % unit == 0:
        return None
    factors = [f"micro_batch_size {micro_batch_size}"] if micro_batch_size else []
    if processes > 1:
        factors.append(f"{processes} processes")
    lower = batch_size // unit * unit
    remedy = "Use a batch_size of " + " or ".join(str(size) for size in (lower, lower + unit) if size)
    if micro_batch_size and batch_size % processes == 0:
        remedy += f", or a micro_batch_size of {smaller_micro_batch(batch_size // processes, micro_batch_size)}"
    return f"is {batch_size}, which is no multiple of {' x '.join(factors)}. {remedy}."


def smaller_micro_batch(per_process: int, than: int) -> int:
    """The largest size below `than` that divides a process's share of the batch, or 1."""
    largest = min(than - 1, per_process, 2**20)  # the last keeps the search short for an absurd batch size
    return next((size for size in range(largest, 1, -1) if per_process % size == 0), 1)
