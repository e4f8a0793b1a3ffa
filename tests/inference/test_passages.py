import numpy as np

from jaxlm.inference.scoring import Passage, pack


def test_a_long_prompt_gives_way_so_that_its_answer_keeps_the_nearest_context():
    (row,), _ = pack([Passage(np.arange(12), given=9)], seq_len=8)
    assert row.tokens.tolist() == [3, 4, 5, 6, 7, 8, 9, 10]
    assert row.targets[row.weights > 0].tolist() == [9, 10, 11]
