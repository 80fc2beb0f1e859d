"""This module is a client of Prometheus's HTTP API. It sends only GET requests for instant and range queries."""

import gzip
import http.client
import io
import json
import os
import re
import time
import urllib.error
import urllib.request
import zlib
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

import numpy as np

from gpusim.common.errors import GpusimError

TOKEN = "GPUSIM_PROMETHEUS_TOKEN"  # This environment variable may hold a bearer token.
PAGE_POINTS = 1440  # Prometheus allows 11,000 points a series. Fewer keep a large fleet's answers small.
MAX_BYTES = 2**28
PAUSES_S = (0.5, 2.0, 8.0)  # A busy server is asked again after each of these.
MOST_TIMEOUTS = 3
_TOO_LARGE = re.compile(r"(?i)too many|exceed|\blimit\b|maxSamples|maxPoints")
_TOO_SLOW = re.compile(r"(?i)timed? ?out|deadline")

Labels = dict[str, str]


class Series(NamedTuple):
    labels: Labels
    times: np.ndarray  # [points] Unix seconds
    values: np.ndarray  # [points] finite numbers


class QueryError(GpusimError):
    """The server works, but it did not answer this query."""


class Unavailable(GpusimError):
    """The server does not answer now. Nothing shows that a setting is wrong."""


class _TooLarge(QueryError):
    """A shorter range may succeed."""


class _TooSlow(_TooLarge, Unavailable):
    """The server or the client ran out of time."""


class _Busy(Unavailable):
    """The same request may succeed later."""


class Client:
    """`url_key` is the setting that errors name. `warnings` collects those that the server sends."""

    def __init__(self, url: str, timeout_s: float = 60.0, url_key: str = "pull.url") -> None:
        self.url, self.timeout_s, self.warnings = _checked_url(url, url_key), timeout_s, list[str]()
        self._key, self._token = url_key, os.environ.get(TOKEN, "").strip().removeprefix("Bearer ")
        if not re.fullmatch(r"[!-~]*", self._token):
            raise GpusimError(f"{TOKEN} has a space or a character that no token has; set it to the token alone")
        self._opener = urllib.request.build_opener(_SameServer(url_key))

    def instant(self, query: str, at: float | None = None) -> list[Series]:
        """Return the query's series at one time, or now. Each has one point."""
        return self._ask("query", {"query": query} | ({} if at is None else {"time": at}))

    def range(self, query: str, times: np.ndarray) -> list[Series]:
        """Return the query's series at evenly spaced whole seconds, in pages as short as the server needs."""
        step, pages = int(times[1] - times[0]) if len(times) > 1 else 1, dict[str, list[Series]]()
        done, size, timeouts = 0, PAGE_POINTS, 0
        while done < len(times):
            page = times[done : done + size]
            try:
                found = self._ask("query_range", {"query": query, "start": page[0], "end": page[-1], "step": step})
            except _TooLarge as error:
                timeouts += isinstance(error, _TooSlow)
                if len(page) == 1 or timeouts > MOST_TIMEOUTS:
                    raise
                size = max(1, len(page) // 4)
                continue
            for series in found:
                pages.setdefault(json.dumps(series.labels, sort_keys=True), []).append(series)
            done, timeouts = done + len(page), 0
        return [_joined(parts) for parts in pages.values()]

    def _ask(self, path: str, arguments: dict[str, Any]) -> list[Series]:
        url = f"{self.url}/api/v1/{path}?{urlencode(arguments | {'timeout': f'{self.timeout_s:g}'})}"
        for pause_s in PAUSES_S:
            try:
                return self._series(*self._get(url))
            except _Busy:
                time.sleep(pause_s)
        return self._series(*self._get(url))

    def _get(self, url: str) -> tuple[int, bytes]:
        headers = {"Accept-Encoding": "gzip"} | ({"Authorization": f"Bearer {self._token}"} if self._token else {})
        try:
            try:
                response = self._opener.open(urllib.request.Request(url, headers=headers), timeout=self.timeout_s)
            except urllib.error.HTTPError as failure:
                response = failure
            with response:
                return response.status, _body(response, time.monotonic() + self.timeout_s)
        except urllib.error.URLError as error:
            raise Unavailable(f"cannot reach {self.url} ({self._plain(error.reason)}); check {self._key}") from None
        except TimeoutError:
            raise _TooSlow(f"{self.url} did not answer within {self.timeout_s:g} s; {self._for_time}") from None
        except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
            raise _Busy(f"{self.url} broke off its answer ({self._plain(error)}); try again") from None

    def _series(self, status: int, body: bytes) -> list[Series]:
        try:
            answer = json.loads(body)
            if status == 200 and answer["status"] == "success":
                self._note(answer)
                return _parsed(answer["data"])
            said = answer["error"]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            said = body[:2000].decode(errors="replace") if status != 200 else None
        raise self._failure(status, None if said is None else self._plain(said))

    def _failure(self, status: int, said: str | None) -> GpusimError:
        if status in (401, 403):
            fix = f"check the token in {TOKEN}" if self._token else f"put a bearer token in {TOKEN}"
            return GpusimError(f"{self.url} refused access (HTTP {status}); {fix}")
        if said is None or status in (404, 405):
            return GpusimError(f"{self.url} does not answer as Prometheus does (HTTP {status}); check {self._key}")
        cause = f"{self.url} answered HTTP {status} ({said})"
        if status == 504 or (status != 400 and _TOO_SLOW.search(said)):
            return _TooSlow(f"{cause}; {self._for_time}")
        if status == 413 or (status != 429 and _TOO_LARGE.search(said)):
            return _TooLarge(f"{cause}; select fewer series, or raise the server's limit")
        return (
            _Busy(f"{cause}; try again") if status == 429 or status >= 500 else QueryError(f"{cause}; check the query")
        )

    @property
    def _for_time(self) -> str:
        return f"select fewer series, or raise {self._key.partition('.')[0]}.timeout_s"

    def _note(self, answer: dict[str, Any]) -> None:
        notes = [*(answer.get("warnings") or ()), *["its answer is partial"] * bool(answer.get("isPartial"))]
        for note in map(self._plain, notes):
            if not note.startswith("PromQL info") and note not in self.warnings and len(self.warnings) < 10:
                self.warnings.append(note)

    def _plain(self, text: object) -> str:
        """Return the server's text as one short printable line. It may quote the request's headers."""
        line = str(text).replace(self._token, "TOKEN") if self._token else str(text)
        return " ".join("".join(each if each.isprintable() else " " for each in line[:2000]).split())[:200]


class _SameServer(urllib.request.HTTPRedirectHandler):
    """This handler follows a redirect only within one server, so that the token goes nowhere else."""

    def __init__(self, url_key: str) -> None:
        self._key = url_key

    def redirect_request(self, request: urllib.request.Request, answer: Any, *rest: Any) -> Any:
        if urlsplit(rest[-1])[:2] != urlsplit(request.full_url)[:2]:
            answer.close()
            raise GpusimError(f"the server redirects to another address; set {self._key} to the final one, or log in")
        return super().redirect_request(request, answer, *rest)


def _checked_url(url: str, key: str) -> str:
    """Return the address without a trailing API path. No error repeats it, since it may hold a secret."""
    if re.search("[@?#]", url):
        raise GpusimError(f"{key} is stored, so it takes no password and no query; put a bearer token in {TOKEN}")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", url):
        raise GpusimError(f"{key} is no web address; write it as http://HOST:PORT or https://HOST/PATH")
    return re.sub(r"(/api/v1(/query(_range)?)?)?/*$", "", url)


def _body(response: Any, deadline: float) -> bytes:
    body = bytearray()
    while len(body) <= MAX_BYTES and (piece := response.read1(2**20)):
        body += piece
        if time.monotonic() > deadline:
            raise TimeoutError
    if response.length and len(body) <= MAX_BYTES:
        raise EOFError("it was cut short")
    is_packed = response.headers.get("Content-Encoding") == "gzip" and len(body) <= MAX_BYTES
    text = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BYTES + 1) if is_packed else bytes(body)
    if len(text) > MAX_BYTES:
        raise _TooLarge(f"an answer is over {MAX_BYTES >> 20} MiB; select fewer series")
    return text


def _parsed(data: dict[str, Any]) -> list[Series]:
    result = [{"metric": {}, "value": data["result"]}] if data["resultType"] == "scalar" else data["result"] or []
    found = []
    for each in result:
        times, values = np.array([each["value"]] if "value" in each else each["values"], float).reshape(-1, 2).T
        if (keep := np.isfinite(values) & np.isfinite(times)).any():
            found.append(Series({key: str(text) for key, text in each["metric"].items()}, times[keep], values[keep]))
    return found


def _joined(parts: list[Series]) -> Series:
    """Join a series' pages. A frontend that aligns its steps may repeat a point at the edge of two."""
    times, first = np.unique(np.concatenate([each.times for each in parts]), return_index=True)
    return Series(parts[0].labels, times, np.concatenate([each.values for each in parts])[first])
