"""Headless Chromium, which can reach nothing but loopback."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver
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
    def __init__(self, browser, url, size=(1200, 760)):
        self.browser = browser
        width, height = size
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        browser.get(url)
        self.wait(lambda: self.all("#model option") or self["#error"].text)

    def __getitem__(self, selector):
        return self.all(selector)[-1]

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def wait(self, condition):
        return WebDriverWait(self.browser, DEADLINE_S, 0.02).until(lambda _: condition())

    def set(self, **settings):
        for name, value in settings.items():
            field = self[f"[name={name}]"]
            self.browser.execute_script("arguments[0].value = arguments[1]", field, value)

    def say(self, text):
        self["#message"].send_keys(text + "\n")
        self.wait(self["#send"].is_displayed)
