"""Several labels, labels that are numbers, and groups."""

import numpy as np
import pytest

from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.rows import Label
from shardwright.trainer.data.files import Reuse
from tests.support.preparing import all_rows, prepare, said

LOG = (
    "user,click,stars,deal,spend,w\n"
    "a,1,5,won,10,1\nb,0,,lost,,1\n7,NA,2,,40,2\na,0,4,none,-2,1\nnew,1,1,won,1000,1\n"
)
KEYS = {
    "label": ["click", "stars", "deal", "spend"],
    "per_label": {
        "stars": {"threshold": 4},
        "deal": {"positive": "won"},
        "spend": {"kind": "number"},
    },
    "categorical": "user",
    "eval_fraction": 0.2,
}
NAN = np.nan


def test_each_label_has_its_rule_and_may_be_missing(tmp_path):
    data = prepare(tmp_path, LOG, **KEYS, weight="w")
    np.testing.assert_equal(
        all_rows(data).labels,
        [[1, 1, 1, 10], [0, NAN, 0, NAN], [NAN, 0, NAN, 40], [0, 1, 0, -2], [1, 0, 1, 1000]],
    )
    assert data.shape.labels == (
        Label("click", "binary", 1 / 3),
        Label("stars", "binary", 1 / 2),
        Label("deal", "binary", 1 / 3),
        Label("spend", "number", 22, pytest.approx(np.std([10, 40, 40, -2]))),
    )
    assert "20.0%  a number, with a mean of 22" in said(data)


def test_scoring_and_a_warm_start_keep_a_numbers_scale(tmp_path):
    run = prepare(tmp_path, LOG, **KEYS)
    unlabelled = Reuse(run.folder, scoring=True, labelled=False)
    assert prepare(tmp_path, "user\na\n", reuse=unlabelled, **KEYS).shape.labels == run.shape.labels
    later = "user,click,stars,deal,spend\na,1,5,won,3\n"
    scored = prepare(tmp_path, later, reuse=Reuse(run.folder, scoring=True), **KEYS)
    assert scored.shape.labels == run.shape.labels
    click, *_, spend = prepare(tmp_path, later, reuse=Reuse(run.folder), **KEYS).shape.labels
    assert click.mean == 1 and spend == run.shape.labels[3]
    for labels in (["stars", "click", "deal", "spend"], ["stars", "deal", "spend"]):
        with pytest.raises(ShardwrightError, match=r"the earlier run had click \(binary\), stars"):
            prepare(tmp_path, later, reuse=Reuse(run.folder), **KEYS | {"label": labels})


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (LOG, {"per_label": {}}, r"'stars' is '5', not 0 .*per_label.stars=\{kind:number\}"),
        (LOG, {"label": "stars", "per_label": {}}, r"label_threshold.*\{kind:number\}"),
        (LOG, {"label": "spend", "per_label": {"spend": {"kind": "number"}}}, "'spend' is empty"),
        (LOG.replace("40", "$40"), {}, r"line 4: 'spend' is '\$40', not a number"),
        (LOG.replace("40", "1e39"), {}, "too large"),
        (LOG.replace("NA", "-1"), {}, "both 0 and -1.*data.per_label.click.threshold"),
        ("user,click,stars,deal,spend\na,1,5,won,\n", {}, "no training row has a value in 'spend'"),
    ],
)
def test_a_bad_label_is_refused_with_its_cause(content, keys, message, tmp_path):
    with pytest.raises(ShardwrightError, match=message):
        prepare(tmp_path, content, **KEYS | keys)


def test_a_threshold_for_all_labels_is_warned_of_where_it_leaves_one_class(tmp_path):
    keys = {"label": ["click", "stars"], "label_threshold": 4, "categorical": "user"}
    assert "warning: the label 'click' is 0 in every" in said(prepare(tmp_path, LOG, **keys))
    assert "warning" not in said(prepare(tmp_path, LOG, per_label={"click": {}}, **keys))


def test_label_keys_are_read_and_their_mistakes_named():
    table = ["data=table", "data.path=x"]
    assert load_config([*table, "data.label=[y]"]).data.label == "y"
    both = [*table, "data.label=[click,spend €]"]
    config = load_config([*both, "+data.per_label.spend €={kind:number}"])
    assert config.data.per_label["spend €"].kind == "number"
    for entry, message in (
        ("clik={threshold:1}", "no label. Did you mean 'click'"),
        ("click={kind:number,threshold:1}", "only one of"),
        ("click={treshold:1}", "Did you mean 'threshold'"),
    ):
        with pytest.raises(ShardwrightError, match=message):
            load_config([*both, f"+data.per_label.{entry}"])


@pytest.mark.parametrize("feature", ["User", "deal"])
def test_groups_have_keys_also_where_training_never_saw_them(feature, tmp_path):
    keys = {"label": "w", "label_threshold": 2, "categorical": feature, "group": "user"}
    run = prepare(tmp_path, LOG, **keys, eval_fraction=0.2)
    a, b, seven, a_again, new = all_rows(run).groups
    assert run.shape.grouped and a == a_again and len({a, b, seven, new}) == 4
    scoring = Reuse(run.folder, scoring=True)
    scored = prepare(tmp_path, "user,deal,w\nnew,x,1\n7.0,x,1\nz,x,1\n", reuse=scoring, **keys)
    assert all_rows(scored).groups[:2].tolist() == [new, seven]
    if feature == "deal":
        without = prepare(tmp_path, "deal,w\nwon,1\n", reuse=scoring, **keys)
        assert not without.shape.grouped and all_rows(without).groups is None
        with pytest.raises(ShardwrightError, match=r"data\.group: .* no column 'user'"):
            prepare(tmp_path, "deal,w\nwon,1\n", **keys)
