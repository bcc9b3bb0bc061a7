import torch
from tensordict import TensorDict

import workbench as wb
from tests.buffers.helpers import filled


def test_it_shows_fill_keys_memory_and_priorities():
    buffer = wb.ReplayBuffer(wb.LazyTensorStorage(1000), wb.PrioritizedSampler())
    buffer.extend(TensorDict({("next", "x"): torch.zeros(250, 3)}, [250]))
    buffer.update_priority([0, 1], [0.5, 7.0])
    html = buffer._repr_html_()
    shown = ["250 of 1,000 slots", "next.x", "float32[3]", "12.0 kB", "least 0.5", "most 7"]
    assert [text for text in shown if text not in html] == []


def test_an_empty_buffer_and_zero_priorities_render():
    assert "0 of 10 slots" in filled(0, sampler=wb.PrioritizedSampler())._repr_html_()
    buffer = filled(2, sampler=wb.PrioritizedSampler())
    buffer.update_priority([0, 1], 0.0)
    assert "nan%" not in buffer._repr_html_()


def test_keys_stay_text():
    buffer = filled(0, sampler=wb.SliceSampler(2, traj_key="<script>"))
    buffer.add(TensorDict({"<script>": 1}))
    html = buffer._repr_html_()
    assert "<script>" not in html and html.count("&lt;script&gt;") == 2
