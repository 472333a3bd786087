"""`workbench lab` from a wheel, driven in Chromium as a user would drive it."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.parse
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
IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
WATCH_FOR_WORK = """view => new MutationObserver(() => window.worked ||= view.textContent.includes("Working"))
    .observe(view, {childList: true, subtree: true})"""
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


def get(server, path, **query):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"{server['url']}{path}?{urllib.parse.urlencode({'token': server['token']} | query)}")


def test_the_server_wants_its_token(server):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        get(server, "api/contents", token="")
    listed = json.load(get(server, "api/contents"))["content"]
    assert {item["name"] for item in listed} >= {path.name for path in ROOT.glob("notebooks/[!.]*.*")}


@pytest.fixture
def page(server):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs Chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM)
        page = browser.new_page(viewport={"width": 1300, "height": 7000})  # JupyterLab draws only the cells in sight
        page.goto(f"{server['url']}?token={server['token']}")
        page.wait_for_function(IDLE)
        yield page
        browser.close()


def command(page, name):
    page.evaluate(f"window.jupyterapp.commands.execute('{name}').then(() => null)")


def exported(server, name):
    """What File > Save and Export > HTML gives with its default options, under which it sanitizes."""
    return get(server, f"nbconvert/html/{name}", sanitize_html="true").read().decode()


def pictures_in(export):
    assert not re.search("&lt;/?(img|style|th|tbody|i)\\b", export)
    return re.findall(r'<img [^>]*src="(data:[^"]+)"', export)


def point_at(page, picture, panel, across, down):
    """Moves the pointer to a fraction of a map's width and height."""
    left, top, width, height = page.locator(".wb-hint").evaluate(f"hint => hint.maps[{panel}].box")
    box = picture.bounding_box()
    page.mouse.move(box["x"] + (left + across * width) * box["width"], box["y"] + (top + down * height) * box["height"])


def test_the_tour(page, server, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    pictures, view = page.locator(".jp-OutputArea img"), page.locator(".jp-OutputArea").last
    expect(pictures).to_have_count(3)  # before any cell has run, and while the notebook is not trusted
    assert all(pictures.evaluate_all("images => images.map(image => image.naturalWidth > 500)"))
    expect(page.locator(".wb-notice").first).to_contain_text("race in block")

    page.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(page.locator(".wb-hint")).to_contain_text("Point at an element", timeout=PATIENCE)
    expect(view).to_contain_text("bank conflicts0 in")
    expect(page.locator(".jp-OutputArea [data-mime-type$=stderr]", has_text="Error")).to_have_count(0)
    expect(pictures).to_have_count(3)
    first = pictures.last.get_attribute("src")

    page.locator(".wb-stages input").fill("9")
    page.locator(".wb-stages input").press("Enter")
    expect(view).to_contain_text("H100 allows 232,448 per block")
    expect(pictures).to_have_count(2)
    page.screenshot(path=tmp_path / "refused.png")
    view.evaluate(WATCH_FOR_WORK)
    page.get_by_role("button", name="Set stages=").click()
    expect(view).to_contain_text("bank conflicts0 in")
    assert page.evaluate("window.worked")
    page.locator(".wb-algorithm select").select_option("simple_mma")
    expect(page.locator(".wb-schedule select")).to_have_value("simple")
    page.get_by_role("button", name="Check", exact=True).click()
    expect(page.locator(".wb-verdict")).to_contain_text("give the same bits", timeout=PATIENCE)
    page.locator(".wb-algorithm select").select_option("double_mma")
    expect(pictures.last).to_have_attribute("src", first)

    page.locator(".wb-lhs_swizzle select").select_option("0")
    expect(view).to_contain_text(conflicts := re.compile(r"bank conflicts[1-9][\d,]+ in"))
    expect(page.locator(".wb-hint")).to_contain_text("Point at an element")
    expect(page.locator(".wb-algorithm select")).to_have_value("custom")
    last = pictures.last.get_attribute("src")
    assert last != first
    page.screenshot(path=tmp_path / "running.png")

    command(page, "docmanager:save")
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.reload()
    page.wait_for_function(IDLE)
    expect(view).to_contain_text(conflicts)
    expect(pictures.last).to_have_attribute("src", last)
    expect(view).to_contain_text("model not found")
    expect(view.get_by_text("model not found")).to_be_hidden()
    page.screenshot(path=tmp_path / "reopened.png")

    tip = page.locator(".wb-tip")
    point_at(page, pictures.last, 2, 1.5 / 8, 5.5 / 16)
    expect(tip).to_contain_text(re.compile(r"a\[5, 8:16\]: warp 1, lane 9\slands at byte 656 of the buffer, in bank 4"))
    assert page.locator(".wb-outline").count() >= 4  # in the operand and in the stage, and in the corner of each
    page.screenshot(path=tmp_path / "hovering.png")
    point_at(page, pictures.last, 0, 0.01, 0.005)
    expect(tip).to_contain_text("a[0, 0:8]: warp 0, lane 0")
    expect(tip).to_be_in_viewport(ratio=1)

    export = exported(server, "tour.ipynb")
    assert pictures_in(export)[2:] == [last]
    assert re.search("<b>bank conflicts</b></td><td>[1-9]", export)
    assert "<td><b>wavefronts</b></td>" in export


def test_every_notebook_exports_with_its_pictures(server):
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        if path.stem != "tour":
            assert len(pictures_in(exported(server, path.name))) == path.read_text("utf-8").count('"image/png": "') > 0
