"""The page that `replaydb report` writes, parsed, and what its tests share."""

import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image


class Node:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    def walk(self):
        for child in self.children:
            if isinstance(child, Node):
                yield child
                yield from child.walk()

    def all(self, tag, kind=None):
        nodes = [node for node in self.walk() if node.tag == tag]
        return [n for n in nodes if kind is None or kind in n.attributes.get("class", "").split()]

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def card(self, title):
        [card] = [c for c in self.all("figure", "card") if c.children[0].text == title]
        return card

    def terms(self):
        return {div.children[0].text: div.children[1].text for div in self.all("dl")[0].children}

    def rows(self, kind=None):
        rows = self.all("table", kind)[0].all("tr")[1:]
        return {row.children[0].text: row.children[1:] for row in rows}

    def findings(self):
        return [finding.text for finding in self.all("li", "finding")]

    def bars(self):
        """Each bar's lower and upper label, and its count."""
        titles = [bar.text.replace(",", "") for bar in self.all("rect")]
        parts = [re.fullmatch(r"(\S+)(?: to (\S+))?: (\d+) \w+", t).groups() for t in titles]
        return [(float(low), float(high or low), int(count)) for low, high, count in parts]

    def pictures(self):
        sources = [img.attributes["src"].split(",")[1] for img in self.all("img")]
        return [np.array(Image.open(io.BytesIO(base64.b64decode(source)))) for source in sources]

    def shortlists(self):
        """Each list's ids, and how many others are tied with its last."""
        rows = [row.children for row in self.all("div", "shortlists")[0].all("dl")[0].children]
        return {
            title.text: (
                [int(digits(id)) for id in ids.text.split(",")],
                int("0" + digits(more.text)),
            )
            for title, ids, more in rows
        }

    def lines(self):
        """The heights of each action's points, from 0 to 1, by their places."""
        paths = [path.attributes["d"] for path in self.all("path", "line")]
        points = [re.findall(r"(\d+),(\d+)", path) for path in paths]
        return [{int(x): 1 - int(y) / 100 for x, y in line} for line in points]


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("", [])]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(node := Node(tag, attributes))
        if tag not in ("meta", "img"):
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


@pytest.fixture
def report(cli, db):
    def run(*arguments):
        db.commit()
        cli.run("report", "out.html", *arguments)
        return parse(cli.folder / "out.html")

    return run


def parse(path):
    parser = Parser()
    parser.feed(path.read_text())
    [page] = parser.open
    return page


def digits(text):
    return "".join(filter(str.isdigit, text))


def number(text):
    return float(text.replace(",", ""))


def size(cell):
    return number(cell.attributes["title"].split()[0])


def close_to(expected):
    """The page gives four digits."""
    return pytest.approx(expected, rel=6e-4)


def check_figures(card, values):
    low, median, high = np.percentile(values, [5, 50, 95])
    expected = [values.min(), low, median, values.mean(), high, values.max()]
    assert [number(figure) for figure in card.terms().values()] == close_to(expected)
    assert sum(count for _, _, count in card.bars()) == len(values)


def add_episodes(table, lengths, **fields):
    ends = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    table.extend(fields | {"terminated": ends})
