"""The benchmark for accelerators, which no machine of the project has, must at least run at its tiny size."""

from benchmarks.accelerator import measure


def test_each_comparison_gives_a_ratio(tmp_path):
    heading, *results = measure(tmp_path, 1)
    assert "cpu" in heading.ours and "tiny size" in heading.beside
    assert len(results) == 4 and all(result.ratio > 0 for result in results)
