from pathlib import Path
from unittest import mock

import numpy as np

from manyarms import read_transitions
from manyarms.offline.transitions import checking, tabular
from manyarms.tables import files
from tests.platform.offline.transitions.support import endings, make_log, refused
from tests.support import workbook


def test_a_table_s_own_names_find_their_next_columns():
    Path("log").write_text("Next Speed,speed,next_gap,gap,pedal,gain,Done\n3,1,4,2,1,0.5,yes\n")
    columns = {"observations": ["speed", "gap"], "actions": "pedal", "rewards": "gain"}
    log = read_transitions("log", columns=columns)
    assert (log.observations.tolist(), log.next_observations.tolist()) == ([[1, 2]], [[3, 4]])
    refused("log", "it has no pedals. Did you mean pedal?", columns=columns | {"actions": "pedals"})
    refused("log", "gain has no next_gain", columns=columns | {"observations": ["speed", "gain"]})
    refused("log", "no role action. Did you mean actions?", columns={"action": "pedal"})


def test_a_column_may_be_both_an_observation_and_the_step():
    Path("log").write_text("id,x,t,action,reward,terminal\n0,6,1,0,0,1\n0,5,0,0,0,0\n")
    log = read_transitions("log", columns={"observations": ["x", "t"], "episode": "id", "step": "t"})
    assert log.observations.tolist() == [[5, 0], [6, 1]]


def test_only_one_family_of_columns_is_the_observation():
    Path("log").write_text("obs_next_0,state_0,obs_0,state,action,reward,terminal\n2,9,1,TX,0,0,1.0\n")
    log = read_transitions("log")
    assert (log.observations.tolist(), log.next_observations.tolist()) == ([[1]], [[2]])


def test_a_column_that_ends_in_next_is_no_observation():
    Path("log").write_text("obs_a,obs_a_next,obs_b,obs_b_next,action,reward,done\n1,2,true,false,0,0,1\n")
    log = read_transitions("log")
    assert (log.observations.tolist(), log.next_observations.tolist()) == ([[1, 1]], [[2, 0]])


def test_a_folder_s_tables_are_joined_by_number_and_never_with_their_columns_swapped():
    Path("logs").mkdir()
    for part in (9, 10):
        Path(f"logs/part-{part}.csv").write_text(f"obs_x,obs_y,action,reward,done\n{part},0,0,0,0\n")
    assert read_transitions("logs").observations.tolist() == [[9, 0], [10, 0]]
    Path("logs/part-11.csv").write_text("obs_y,obs_x,action,reward,done\n0,11,0,0,1\n")
    refused("logs", "part-11.csv: it has obs_y where logs/part-9.csv has obs_x")
    listed = read_transitions("logs", columns={"observations": ["obs_x", "obs_y"]})
    assert listed.observations.tolist() == [[9, 0], [10, 0], [11, 0]]


def test_csv_is_read_in_pieces_that_keep_their_episodes_and_row_numbers(monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", 30)
    rows = [f"{name},{step},{step},0,0,0\n" for step in range(2) for name in ("ann", "bob", "cy")]
    Path("log").write_text(text := "episode,t,obs,action,reward,terminal\n" + "".join(rows))
    with mock.patch.object(checking, "require_memory") as each_piece:
        assert endings("log") == ([], [1, 3, 5])
    assert each_piece.call_count > 1
    Path("log").write_text(f"{text}cy,2,x,0,0,0\n")
    refused("log", "row 8: obs is 'x'")


def test_the_pieces_of_a_csv_are_small_beside_the_file(monkeypatch):
    monkeypatch.setattr(tabular, "_SMALLEST_PIECE", 1)
    monkeypatch.setattr(tabular, "_PIECES", 4)
    Path("log").write_text("obs,action,reward,done\n" + "1,0,0,1\n" * 100)
    assert max(len(piece.arrays["actions"]) for piece in tabular.text_pieces(Path("log"), {})) < 30


def test_a_workbook_s_sheet_is_read():
    header = ["obs", "action", "reward", "done"]
    Path("log").write_bytes(workbook(May=[header, [1, 0, 0, True]], June=[header, [2.5, 1, 0, True]]))
    assert read_transitions("log", sheet="june").observations.tolist() == [[2.5]]
    refused("log", "has tables in the sheets May, June")
    Path("cut.xlsx").write_bytes(Path("log").read_bytes()[:999])
    refused("cut.xlsx", "a workbook that is damaged")
    np.savez("log.npz", **make_log())
    refused("log.npz", "is no workbook", sheet="June")
