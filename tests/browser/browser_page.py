"""The page at / in a headless Chromium, worked by keyboard."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.remote.webelement import WebElement

sys.path.insert(0, str(Path(__file__).parents[1] / "client"))

from harness import eventually

KEEP_REQUESTS = """
window.sent = [];
const original = fetch;
window.fetch = (path, options) => {
  if (options.body) sent.push(options.body);
  return original(path, options);
};
"""
COPY_A_PICTURE = """
const canvas = new OffscreenCanvas(40, 30);
canvas.getContext("2d").fillRect(0, 0, 20, 30);
return navigator.clipboard.write([new ClipboardItem({"image/png": canvas.convertToBlob()})]);
"""


def start_chromium() -> webdriver.Chrome:
    """It can look up no name, so it reaches only the tests' servers."""
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert program and driver, "install Chromium; on Debian, chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in ("headless", "no-sandbox", "no-proxy-server", "disable-dev-shm-usage"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Page:
    def __init__(self, browser: webdriver.Chrome, port: int, size: tuple[int, int]) -> None:
        self.browser, self.run = browser, browser.execute_script
        origin = f"http://127.0.0.1:{port}"
        screen = {"width": size[0], "height": size[1], "deviceScaleFactor": 1}
        browser.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride", screen | {"mobile": size[0] < 600}
        )
        browser.execute_cdp_cmd("Emulation.setFocusEmulationEnabled", {"enabled": True})
        clipboard = ["clipboardReadWrite", "clipboardSanitizedWrite"]
        browser.execute_cdp_cmd(
            "Browser.grantPermissions", {"origin": origin, "permissions": clipboard}
        )
        browser.get("about:blank")
        self.complaints()
        browser.get(origin)
        self.run(KEEP_REQUESTS)
        eventually(lambda: self.focus().tag_name != "body")

    def all(self, selector: str) -> list[WebElement]:
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector: str) -> list[str]:
        """What a reader sees of those elements."""
        return self.run(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter((each) => each.checkVisibility()).map((each) => each.innerText)",
            selector,
        )

    def text(self, selector: str) -> str:
        """Of the last of them, once it has any."""
        return eventually(lambda: "".join(self.texts(selector)[-1:]))

    def focus(self) -> WebElement:
        return self.browser.switch_to.active_element

    def press(self, *keys: str, holding: str | None = None) -> None:
        actions = ActionChains(self.browser, duration=0)
        if holding:
            actions.key_down(holding).send_keys(*keys).key_up(holding).perform()
        else:
            actions.send_keys(*keys).perform()

    def tab_to(self, name: str) -> None:
        """Goes backward to the control that a screen reader calls so."""
        for _ in range(30):
            if self.focus().accessible_name == name:
                return
            self.press(Keys.TAB, holding=Keys.SHIFT)
        raise AssertionError(f"the keyboard does not reach {name}")

    def use(self, name: str) -> None:
        self.tab_to(name)
        self.press(Keys.ENTER)

    def wait_for_answer(self) -> None:
        eventually(lambda: self.texts(".turn:last-child .retry"))

    def ask(self, text: str) -> None:
        self.tab_to("Message")
        self.press(text, Keys.ENTER)
        self.wait_for_answer()

    def paste_a_picture(self) -> None:
        before = len(self.all("#attached img"))
        self.run(COPY_A_PICTURE)
        self.press("v", holding=Keys.CONTROL)
        eventually(lambda: len(self.all("#attached img")) > before)

    def sent(self) -> list[Any]:
        """The messages of each request so far."""
        return [json.loads(body)["messages"] for body in self.run("return sent")]

    def complaints(self) -> list[str]:
        """What the console has got since the last call: exceptions, and whatever was blocked."""
        return [entry["message"] for entry in self.browser.get_log("browser")]
