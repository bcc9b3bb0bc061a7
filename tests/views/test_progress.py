"""Progress bars are text in a notebook, so that they are saved with it."""

import pytest
from IPython.core.interactiveshell import InteractiveShell
from tqdm.notebook import tqdm

from workbench._base.progress import bars_as_text

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture
def shown(monkeypatch, tmp_path):
    """Every bundle that is displayed or updated."""
    shell, bundles = InteractiveShell.instance(ipython_dir=str(tmp_path)), []
    monkeypatch.setattr(shell.display_pub, "publish", lambda data, **_: bundles.append(data))
    yield bundles
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def test_a_bar_is_text_up_to_its_last_state_and_the_users_later_bars_are_widgets(shown):
    with bars_as_text():
        with bars_as_text():
            pass
        with tqdm(total=3, desc="a < b") as bar:
            bar.update()
    assert all(list(bundle) == ["text/plain"] for bundle in shown)
    assert " ".join(shown[-1]["text/plain"].split()).startswith(
        f"a < b: 33% {'█' * 10}{'░' * 20} 1/3"
    )
    tqdm(total=3).close()
    assert WIDGET in shown[-1]


def test_a_bar_that_is_not_to_be_left_goes(shown):
    with bars_as_text():
        list(tqdm(iter("abc"), leave=False))
    assert shown[0]["text/plain"] and not shown[-1]["text/plain"]
