import subprocess
import sys


def test_colors_can_be_the_first_view_that_is_used():
    subprocess.run([sys.executable, "-c", "import workbench as wb; wb.colors.change"], check=True)
