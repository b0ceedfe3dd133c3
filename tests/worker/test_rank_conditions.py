import pytest

from shardbench.worker.patches.rank_conditions import ranks_treated_differently


@pytest.mark.parametrize(
    ("source", "ranks"),
    [
        ("if rank == 0 or dist.get_rank() != world_size - 1: pass", []),
        ("if args.local_rank == 3: pass", [3]),
        ("if 3 == int(os.environ['RANK']): pass", [3]),
        ("rank, world = setup()\nif rank == world // 2: pass", [4]),
        ("if accelerator.process_index % 4 == 1: pass", [1]),
        ("if rank in (2, 5) and 2 < rank < 6: pass", [2, 3, 5]),
        ("rank = 0\nworld_size = 1\nlogger_rank = world_size - 2\nif rank == logger_rank: pass", [6]),
        ("me = dist.get_rank()\nJUDGE = 2\nif me == JUDGE: pass", [2]),
        ("if lora_rank == 4 or rank == chosen or rank // 0 == 1 or step == 3: pass", []),
        ("rank = rank + 1\nif rank == 3: pass", [2]),
        ("if rank ==", []),
    ],
)
def test_one_rank_of_each_kind_is_found_beside_the_first_and_the_last(source, ranks):
    assert ranks_treated_differently(source.encode(), 8) == ranks
