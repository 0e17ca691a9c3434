import json
import shutil

import pytest

from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.files import load_plan
from leanseg.commands.predict import predict_masks
from leanseg.errors import InputError
from leanseg.report.html import write_report
from leanseg.report.tables import format_markdown_table, write_csv
from tests.helpers import read_csv_rows

CASE_NAME, CLASS_NAME = "=1+1 <b>ä&amp;", "</script><i>=organ"


@pytest.fixture(scope="module")
def output_directory(get_trained_bundle, phantoms, tmp_path_factory):
    """Two valid scans and an unreadable one, with names that look like markup and formulas."""
    root = tmp_path_factory.mktemp("report")
    run, scans = (
        shutil.copytree(get_trained_bundle("cfcn_liver_ct"), root / "run"),
        shutil.copytree(phantoms["abdomen"] / "imagesTs", root / "scans"),
    )
    plan = run / "models/plan.json"
    plan.write_text(plan.read_text().replace('"large organ"', json.dumps(CLASS_NAME)))
    (scans / "phantom_05.nii.gz").rename(scans / f"{CASE_NAME}.nii.gz")
    (scans / "bad.nii").write_text("not a scan")
    with pytest.raises(InputError, match=r"bad\.nii"):
        predict_masks(run, scans, root / "out")
    return root / "out"


def test_one_bad_file_does_not_stop_the_rest(output_directory):
    assert sorted(path.name for path in output_directory.glob("[!.]*")) == [
        f"{CASE_NAME}_seg.nii.gz",
        "phantom_06_seg.nii.gz",
        "report.html",
        "volumes.csv",
    ]
    rows = read_csv_rows(output_directory / "volumes.csv")
    assert (rows[0]["case"], rows[0]["class"], len(rows)) == (f"'{CASE_NAME}", CLASS_NAME, 4)


def test_tables_keep_text_as_text(tmp_path):
    write_csv(tmp_path / "a.csv", [{"a": text, "b": -1.5} for text in ("@x", " -2", 'say "hi", twice')])
    assert (tmp_path / "a.csv").read_text("utf-8-sig").splitlines()[1:] == [
        "'@x,-1.5",
        "' -2,-1.5",
        '"say ""hi"", twice",-1.5',
    ]
    assert format_markdown_table([{"a": "<b>|x"}]).splitlines()[-1] == r"| \<b\>\|x |"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(output_directory, tmp_path):
    from playwright.sync_api import sync_playwright

    count_script = """() => {
        const canvas = document.querySelector("canvas");
        const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
        return pixels.filter((value, index) => index % 4 == 0 && Math.abs(value - pixels[index + 2]) > 20).length;
    }"""
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
        page.goto((output_directory / "report.html").as_uri())

        def count_colored_pixels(draw_index):
            page.wait_for_selector(f"canvas[data-drawn='{draw_index}']")
            return page.evaluate(count_script)

        initial_count, position = count_colored_pixels(1), page.inner_text("#position")
        assert (
            page.inner_text("#name") == CASE_NAME
            and CLASS_NAME in page.inner_text("#sizes")
            and not page.locator("b, i").count()
        )
        assert page.locator("#sides span").all_inner_texts() == ["A", "L", "P", "R"] and "bad.nii" in page.inner_text(
            "#failures"
        )
        page.uncheck("#sizes input >> nth=0")
        assert 0 < count_colored_pixels(2) < initial_count
        page.keyboard.press("o")
        assert count_colored_pixels(3) == 0
        page.keyboard.press("ArrowUp")
        count_colored_pixels(4)
        assert int(page.inner_text("#position").split()[1]) == int(position.split()[1]) + 1
        page.keyboard.press("ArrowRight")
        assert page.inner_text("#name") == "phantom_06" and not errors

        case = {"name": "a", "sizes": [], "confidence": 1, "flags": []}
        write_report(tmp_path / "no_preview.html", load_plan(find_bundle("cfcn_liver_ct")).classes, [case], [])
        page.goto((tmp_path / "no_preview.html").as_uri())
        assert "No preview" in page.inner_text("#position") and not errors
