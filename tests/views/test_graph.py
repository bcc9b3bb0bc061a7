from xml.etree import ElementTree

import workbench as wb
from tests.envs.helpers import Counter


def picture(env):
    html = env._repr_html_()
    return ElementTree.fromstring(html[html.index("<svg") : html.index("</svg>") + 6])


def test_a_diamond_is_drawn_with_its_direct_edges_times_and_literal_keys():
    env = wb.TransformedEnv(
        Counter(),
        wb.FunctionTransform(abs, "observation", "<script>"),
        wb.FunctionTransform(abs, "<script>", "left"),
        wb.FunctionTransform(abs, "<script>", "right"),
        wb.FunctionTransform(max, ["left", "right", "<script>"], "joined"),
    )
    before = picture(env)
    env.rollout(1)
    after = picture(env)
    assert len(after.findall("path")) == 4
    assert len({box.get("transform") for box in after.findall("g")}) == 4
    assert [len(svg.findall("g/text")) for svg in (before, after)] == [8, 12]
    assert "→ <script>" in after.itertext() and "<script>" not in env._repr_html_()
