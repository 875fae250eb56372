import multiprocessing

from stagewise.data.loading.workers import Workers


class Doubled:
    def __init__(self):
        self.transform = lambda number: 2 * number

    def __getitem__(self, number):
        return self.transform(number)


def test_workers_fork_also_where_python_would_not():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)  # as from Python 3.14 on
    try:
        workers = Workers(Doubled(), range(3), 1, pin_memory=False, parts=[])
        assert list(workers) == [0, 2, 4]
        workers.close()
    finally:
        multiprocessing.set_start_method(before, force=True)
