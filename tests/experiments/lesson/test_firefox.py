"""The lesson in Firefox. Playwright can't drive a stock Firefox, so a script in the page reports to a local server."""

import json
import queue
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

FIRST = "<script>const faults = []; addEventListener('error', event => faults.push(event.message));</script>"
LAST = """<script>addEventListener("load", () => setTimeout(() => {
  const one = selector => document.querySelector(selector);
  const set = (field, value) => { field.value = value; field.dispatchEvent(new Event("input", { bubbles: true })); };
  set(one("#slider-mask"), 3);
  set(one("#calculator [name=context]"), "4k");
  one("#mistake-repeat-switch").click();
  fetch("/", { method: "POST", body: JSON.stringify({
    faults,
    setting: one("#widget-mask output").textContent,
    cache: one("[data-row=kv] td").dataset.bytes,
    wrong: one("#mistake-repeat .wrong").offsetHeight > 0,
    right: one("#mistake-repeat .right").offsetHeight > 0,
    pictures: [...document.images].every(image => image.naturalWidth > 0),
    overflows: document.documentElement.scrollWidth > innerWidth,
    language: one("a[data-follows=place]").search.split("&")[0],
  }) });
}, 100));</script>"""


@pytest.mark.slow
def test_the_lessons_controls_work_in_firefox(folder, tmp_path):
    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    if not firefox:
        pytest.skip("needs Firefox on the PATH")
    page = (folder / "index.zh.html").read_text("utf-8")
    page = page.replace("<head>", f"<head>{FIRST}").replace("</body>", f"{LAST}</body>")
    (tmp_path / "index.zh.html").write_text(page, encoding="utf-8")
    answers = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (tmp_path / "profile").mkdir()
        address = f"http://127.0.0.1:{server.server_port}/index.zh.html"
        options = ["--headless", "--offline", "--no-remote", "--profile", tmp_path / "profile", address]
        with subprocess.Popen([firefox, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as browser:
            try:
                seen = answers.get(timeout=300)
            finally:
                browser.terminate()
                server.shutdown()
    assert "p = 6" in seen.pop("setting") and int(seen.pop("cache")) == 8 * 4096 * 2 * 28 * 8 * 128 * 2
    expected = {"wrong": True, "right": False, "pictures": True, "overflows": False, "language": "?context=4k"}
    assert seen == {"faults": [], **expected}
