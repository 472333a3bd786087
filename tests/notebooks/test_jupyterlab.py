"""`workbench lab` from a wheel, driven in Chromium as a user would drive it."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
import zipfile

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.notebooks

LAB = (
    *("--no-browser", "--ip=127.0.0.1", "--port=0", "--allow-root", "--LabApp.expose_app_in_browser=True"),
    *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
)
CHROMIUM = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE = 300_000  # milliseconds; the emulator's cache may be cold


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The wheel's files, but with the checkout's emulator, so that its compiled code is not made again."""
    home = tmp_path_factory.mktemp("lab")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
        wheel.extractall(home / "site", [name for name in wheel.namelist() if "/emulator/" not in name])
    (home / "site" / "workbench" / "emulator").symlink_to(ROOT / "workbench" / "emulator")
    folders = {f"JUPYTER_{name}_DIR": str(home / "jupyter") for name in ("CONFIG", "DATA", "RUNTIME")}
    env = os.environ | folders | {"PYTHONPATH": str(home / "site"), "IPYTHONDIR": str(home / "ipython")}
    env.pop("JUPYTER_TOKEN", None)
    process = subprocess.Popen([sys.executable, "-m", "workbench", "lab", *LAB], cwd=home, env=env)
    try:
        deadline = time.monotonic() + 60
        while not list(home.glob("jupyter/jpserver-*-open.html")):
            assert process.poll() is None, "JupyterLab has ended"
            assert time.monotonic() < deadline, "JupyterLab has not started"
            time.sleep(0.2)
        yield json.loads(next(home.glob("jupyter/jpserver-*.json")).read_text())
    finally:
        process.terminate()
        process.wait()


def test_the_server_wants_its_token(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="403"):
        direct.open(f"{server['url']}api/contents")
    listed = json.load(direct.open(f"{server['url']}api/contents?token={server['token']}"))["content"]
    assert {item["name"] for item in listed} == {path.name for path in ROOT.glob("notebooks/*.ipynb")}


@pytest.fixture
def page(server):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs Chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM)
        page = browser.new_page(viewport={"width": 1300, "height": 7000})  # JupyterLab draws only the cells in sight
        page.goto(f"{server['url']}?token={server['token']}")
        page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'")
        yield page
        browser.close()


def test_the_tour(page, tmp_path):
    from playwright.sync_api import expect

    pictures = page.locator(".jp-OutputArea img")
    expect(pictures).to_have_count(3)  # before any cell has run, and while the notebook is not trusted
    assert all(pictures.evaluate_all("images => images.map(image => image.naturalWidth > 500)"))
    expect(page.locator(".wb-notice")).to_contain_text("race in block")
    page.screenshot(path=tmp_path / "saved.png")

    page.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")
    view = page.locator(".wb-view")
    expect(view).to_contain_text(re.compile(r"bank conflicts0 in"), timeout=PATIENCE)
    expect(page.locator(".jp-OutputArea [data-mime-type$=stderr]", has_text="Error")).to_have_count(0)
    expect(pictures).to_have_count(3)

    page.locator(".wb-lhs_swizzle select").select_option("0")
    expect(view).to_contain_text(re.compile(r"bank conflicts[1-9][\d,]+ in"), timeout=30_000)
    expect(view).not_to_contain_text("lhs_swizzle")
    expect(page.locator(".wb-algorithm select")).to_have_value("custom")

    element, other = (view.locator(".wb-cells").nth(1).locator(f".t{thread}").first for thread in (41, 42))
    landed = view.locator(".wb-cells").nth(3).locator(".t41").first
    element.hover()
    tip = element.evaluate("element => getComputedStyle(element, '::after').content")
    assert re.search(r"a\[5, 8:16\]: warp 1, lane 9.*lands at byte 656 of the buffer, in bank 4", tip)
    expect(landed).to_have_css("outline-style", "solid")
    expect(other).to_have_css("outline-style", "none")
    page.screenshot(path=tmp_path / "running.png")

    page.locator(".wb-stages input").fill("9")
    page.locator(".wb-stages input").press("Enter")
    expect(view).to_contain_text("H100 allows 232,448 per block", timeout=30_000)
    page.locator(".wb-algorithm select").select_option("simple_mma")
    page.get_by_role("button", name="Check", exact=True).click()
    expect(page.locator(".wb-verdict")).to_contain_text("give the same bits", timeout=PATIENCE)


def test_the_tiling_notebook_exports_with_its_pictures(tmp_path):
    notebook = ROOT / "notebooks" / "layouts-and-loaders.ipynb"
    subprocess.run([sys.executable, "-m", "nbconvert", "--to=html", f"--output-dir={tmp_path}", notebook], check=True)
    sources = re.findall(r'<img [^>]*src="(\w+):', next(tmp_path.glob("*.html")).read_text("utf-8"))
    assert sources == ["data"] * 5
