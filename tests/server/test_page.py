import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from skerry.server.limits import Limits
from tests.server.harness import Served
from tests.waiting import PATIENCE

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = '<img src="x" onerror="document.title=1"> <b>é</b>'
BRIGHT_PIXELS = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
    .filter((value, index) => index % 4 == 1 && value > 100).length"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_a_chat_in_the_browser(model, puppet, seen):
    with Served(model, Limits(), "s3cret") as served, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.set_default_timeout(1000 * PATIENCE)
        expect.set_options(timeout=1000 * PATIENCE)
        asked, complaints = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        assert "default-src 'none'" in page.goto(served.url).headers["content-security-policy"]
        page.get_by_label("API key").fill("s3cret")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_contain_text("tiny")

        for question, script in (("<i>Hi</i>", f"<think>Hm.</think>{MARKUP}"), ("More", "No")):
            puppet.say(script)
            page.get_by_label("Message").fill(question)
            page.keyboard.press("Enter")
            expect(page.locator(".assistant").last).to_have_text(script.split("</think>")[-1])
            expect(page.locator("#send")).to_have_text("Send")
        assert page.locator("#log > *").all_text_contents() == ["<i>Hi</i>", "Hm.", MARKUP, "More", "No"]
        assert page.locator("#log > * > *").count() == 0 and page.title() == "Skerry"
        assert MARKUP in seen[-1]
        assert float(page.locator("#rate").text_content()) > 0
        expect(page.locator("#caption")).to_contain_text("3 layers, top to bottom, of 7 experts")
        assert page.locator("#map").evaluate(BRIGHT_PIXELS) > 0

        page.get_by_label("Message").fill("x" * 3000)
        page.keyboard.press("Enter")
        expect(page.locator(".error")).to_contain_text("the context holds 2048")
    assert all(url.startswith(served.url) for url in asked)
    assert [complaint for complaint in complaints if "status of 40" not in str(complaint)] == []
