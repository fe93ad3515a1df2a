import gzip
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path
from synthetic import SAMPLE, conllu

from backbones import UserError
from datamodules import load_treebank
from datamodules.formats.conllu import read_conllu
from datamodules.treebanks.annotations import read_tree

CLEAN = (
    "# sent_id = one\n"
    "1-2\tdu\t_\t_\t_\t_\t_\t_\t_\t_\n"
    "1\tde\t_\tADP\t_\t_\t3\tcase\t_\t_\n"
    "2\tle\t_\tDET\t_\t_\t3\tdet\t_\t_\n"
    "3\t10 000\t_\tNUM\t_\t_\t0\troot\t_\tSpaceAfter=No\n"
    "3.1\tgone\t_\tVERB\t_\t_\t_\t_\t_\t_\n"
    "4\t#\t_\tPUNCT\t$.\t_\t3\tpunct\t_\t_\n"
    "\n"
    "1\tnull\t_\tNOUN\t_\t_\t0\troot\t_\t_\n"
    "\n"
)


def read(tmp_path, content, name="a.conllu", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_conllu(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CLEAN, "a.conllu"),
        (CLEAN.replace("\n", "\r\n"), "a.conllu"),
        ("\ufeff" + CLEAN, "a.conllu"),
        ("\n\n" + CLEAN.replace("\n\n", "\n \n\n\n"), "a.conllu"),
        (CLEAN.rstrip("\n"), "a.conllu"),
        (gzip.compress(CLEAN.encode()), "a.conllu.gz"),
    ],
    ids=["clean", "crlf", "bom", "blank lines", "no last newline", "gzip"],
)
def test_files_as_people_save_them_give_one_word_per_syntactic_word(tmp_path, content, name):
    first, second = read(tmp_path, content, name)
    assert (first.id, first.words, second.words) == ("one", ("de", "le", "10 000", "#"), ("null",))
    assert first.upos == ("ADP", "DET", "NUM", "PUNCT")
    assert first.text().string == "de le 10 000 #"
    written = first.text("treebank")
    assert (written.string, written.spans) == ("du 10 000#", ((0, 2), (0, 2), (3, 9), (9, 10)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("\t", " "), "line 2: expected 10 tab-separated columns.*Spaces"),
        (CLEAN.replace("\tdet\t_\t_", "\tdet\t_"), "line 4: .*found 9"),
        (CLEAN.replace("_\n\n1\tnull", "_\n1\tnull"), "line 8: .*blank line missing"),
        (conllu([("_", "X", 0)]), "withheld"),
        ("# only a comment\n", "no sentences"),
        (CLEAN.replace("du", "dû").encode("cp1252"), "data.encoding"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        read(tmp_path, content)
    assert "a.conllu" in str(refusal.value)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.text("\t\n 0129-._#a²", max_size=4))
def test_any_damage_gives_trees_or_a_user_error(tmp_path, start, size, inserted):
    try:
        sentences = read(tmp_path, CLEAN[:start] + inserted + CLEAN[start + size :])
        trees = [read_tree(sentence) for sentence in sentences]
    except UserError:
        return
    for sentence, tree in zip(sentences, trees, strict=True):
        assert len(sentence.text("treebank").spans) == len(tree.depths) == len(sentence.words)


@pytest.mark.parametrize(
    ("heads", "cause"),
    [
        ((0, "_"), "line 2: HEAD"),
        ((0, 99), "line 2: HEAD"),
        ((0, 3, 2), "line 2: .*cycle"),
        ((0, 0), "line 2: a second root"),
    ],
)
def test_bad_heads_stop_only_the_tree_tasks(tmp_path, heads, cause):
    [sentence] = read(tmp_path, conllu([("w", "X", head) for head in heads]))
    with pytest.raises(UserError, match=cause):
        read_tree(sentence)


def test_gold_distances_and_depths_match_shortest_paths():
    for sentence in load_treebank("sample").splits["dev"]:
        tree, graph = read_tree(sentence), np.zeros((len(sentence.words),) * 2)
        for word, head in enumerate(sentence.heads):
            graph[word, int(head) - 1] = head != "0"
        paths = shortest_path(graph, directed=False)
        assert (tree.distances == paths).all()
        assert (tree.depths == paths[sentence.heads.index("0")]).all()


def test_one_file_is_split_with_a_seed_and_no_named_data_is_mixed_in():
    def ids(treebank):
        return {split: {s.id for s in part} for split, part in treebank.splits.items()}

    cut = [load_treebank("en_ewt", train=SAMPLE / "train.conllu", seed=seed) for seed in (0, 0, 1)]
    assert [len(part) for part in ids(cut[0]).values()] == [252, 32, 32]
    assert len(set.union(*ids(cut[0]).values())) == 316
    assert ids(cut[0]) == ids(cut[1]) != ids(cut[2])
    assert "252 train, 32 dev, 32 test" in cut[0].notes[0]


def test_a_treebank_is_downloaded_by_name_and_ewt_must_match_its_checksum(tmp_path, monkeypatch):
    import threading
    import zipfile
    from functools import partial
    from http.server import HTTPServer, SimpleHTTPRequestHandler

    from datamodules.treebanks import loading

    with zipfile.ZipFile(tmp_path / "UD_Welsh-CCG.zip", "w") as archive:
        for split in ("train", "dev", "test"):
            archive.write(SAMPLE / f"{split}.conllu", f"top/cy_ccg-ud-{split}.conllu")
    (tmp_path / "en_ewt-ud-train.conllu").write_text(CLEAN)
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(loading, "ARCHIVE_URL", address + "/{repository}.zip")
        monkeypatch.setattr(loading, "FILE_URL", address + "/{file}")
        assert len(load_treebank("cy_ccg").splits["dev"]) == 50
        with pytest.raises(UserError, match=re.escape("(wrong checksum). Save it by hand")):
            load_treebank("en_ewt")
        server.shutdown()
    assert len(load_treebank("cy_ccg").splits["dev"]) == 50  # With the server gone.


def test_a_named_transfer_treebank_is_utf8_whatever_the_users_files_are(tmp_path, monkeypatch):
    text = conllu([("été", "NOUN", 0)])
    (path := tmp_path / "own.conllu").write_text(text, encoding="cp1252")
    (folder := tmp_path / "ud" / "UD_French-Sequoia").mkdir(parents=True)
    for split in ("train", "dev", "test"):
        (folder / f"fr_sequoia-ud-{split}.conllu").write_text(text, encoding="utf-8")
    monkeypatch.setenv("LIGHTPROBE_DATA", str(tmp_path))
    files = dict.fromkeys(("train", "dev", "test"), path)
    found = load_treebank(**files, transfer=["fr_sequoia", str(path)], encoding="cp1252")
    assert [part[0].words for part in found.splits.values()] == [("été",)] * 5


def test_a_file_is_parsed_once_until_it_is_edited(tmp_path):
    path = tmp_path / "a.conllu"
    path.write_text(CLEAN)
    files = dict.fromkeys(("train", "dev", "test"), path)
    first, second = (load_treebank(**files).splits["train"][1] for _ in range(2))
    path.write_text(CLEAN.replace("null", "void"))
    assert first is second
    assert load_treebank(**files).splits["train"][1].words == ("void",)
