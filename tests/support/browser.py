"""Headless Chromium, which can reach nothing but loopback."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

from tests.support.servers import DEADLINE_S

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def open_browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (*_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Playground:
    """The page as a new user finds it: nothing is stored yet."""

    def __init__(self, browser, url, size=(1200, 760)):
        self.browser = browser
        width, height = size
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        browser.get("about:blank")
        browser.execute_cdp_cmd(
            "Storage.clearDataForOrigin", {"origin": url, "storageTypes": "all"}
        )
        browser.get(url)
        self.settle()

    def __getitem__(self, selector):
        return self.all(selector)[-1]

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((n) => n.textContent)"
        return self.browser.execute_script(script, selector)

    def wait(self, condition):
        return WebDriverWait(self.browser, DEADLINE_S, 0.02).until(lambda _: condition())

    def settle(self):
        """Until the page has started, and every reply has ended and is rendered."""
        self.wait(lambda: not self.all("[aria-busy=true], #send:disabled"))

    def reload(self):
        self.browser.refresh()
        self.settle()

    def set(self, **settings):
        script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
        for name, value in settings.items():
            self.browser.execute_script(script, self[f"[name={name}]"], value)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def say(self, text):
        self["#message"].send_keys(text + "\n")
        self.settle()

    @property
    def draft(self):
        return self["#message"].get_attribute("value")

    @property
    def focused(self):
        return self.browser.switch_to.active_element

    def is_in_sight(self, selector):
        """Nothing covers its middle."""
        script = """const {x, y, width, height} = arguments[0].getBoundingClientRect();
            return document.elementFromPoint(x + width / 2, y + height / 2) === arguments[0]"""
        return self.browser.execute_script(script, self[selector])
