"""Telling what a line is by its form: a question, a turn or a request; or the header or footer of a web page."""

import re

# Not the one in a URL's query.
QUESTION_MARK = re.compile(r"[?？؟](?![\w%]+=)")
SENTENCE_END = re.compile(r"[.!?。！？؟।][\"'”’)]?$")
# The label of a turn in plain text, with its colon.
SPEAKER = re.compile(
    r"(?:\b[QA]|(?i:\b(?:question|answer|user|human|customer|assistant|agent|instruction|input|output|response|query"
    r"|problem|solution|task))|问题?|答案?|回答|用户|助手)[\"'*]{0,2} ?[:：]"
)
MAX_SPEAKER_CHARACTERS = 15
COLON = re.compile("[:：]")
# The same in JSON or in a chat template.
ROLE = re.compile(
    r"\"role[\"']|'role[\"']|<\|\w+\|>|\[/?INST\]"
    r"|<(?:user|assistant|question|answer)>|### (?:Instruction|Input|Response)"
)
# What people ask for without a question mark. No header or footer reads like this, but for the stock ones below.
REQUEST = re.compile(
    r"^\W*(?i:please|add|answer|book|calculate|cancel|change|check|classify|compute|continue|convert|count|create"
    r"|describe|explain|extract|find|get|give|list|make|move|paraphrase|refund|remind|reserve|rewrite|schedule|send|set"
    r"|show|simplify|solve|subtract|summari[sz]e|tell|track|translate|write)(?: [a-z\d#]|\W*$)"
    r"|\b(?:I(?:'m|'d| am| need| want| would)|[Mm]y|me|please)\b|^(?:请|帮我|我[想要])"
)
# A question that lacks its mark. With a few names in it, it would pass for a title or a date line.
UNMARKED_QUESTION = re.compile(
    r"^\W*(?:(?:In|On|At|To|By|For|From) )?(?i:who|whom|whose|what|when|where|which|why|how)\b"
    r"|^\W*(?:Is|Are|Was|Were|Do|Does|Did|Has|Had|Can|Name|Define) |谁|什么|哪|多少|吗$"
)
# A tool call.
CALL = re.compile(r"\w\(\{|\w\(\w+=|[\"']arguments[\"']")

MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}"
ORDINAL = r"\d\d?(?:st|nd|rd|th)?"
DAY = (
    rf"\b(?:{WEEKDAY},? )?(?:{ORDINAL} {MONTH},? \d{{4}}|{MONTH} (?:{ORDINAL}, ?|{ORDINAL} )?\d{{4}})"
    r"|\d{4} ?[-/.年] ?\d\d? ?[-/.月] ?\d\d?(?: ?日)?|\b\d\d?[-/.]\d\d?[-/.]\d{4}"
)
TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?(?:[ap]m|utc|gmt|z)\b)?"
DATE = re.compile(rf"(?:{DAY})(?:(?:T|,? (?:at )?){TIME})?|{TIME}", re.IGNORECASE)
# How each word of a date starts.
DATE_WORD = re.compile(rf"[\d年月日]|{MONTH}|{WEEKDAY}|(?:st|nd|rd|th|at|[ap]m|utc|gmt|[tz])(?![a-z])", re.IGNORECASE)

# The stock phrases of headers and footers. Most must start a line: people also ask about cookies. None says who wrote
# the text or what it is about, since that may be a task's answer.
NOTICE = re.compile(
    r"©|\bcopyright (?:\(c\) )?\d{4}|all rights reserved|版权所有|ICP备|责任编辑"
    r"|^\W*(?:(?:updated|retrieved|accessed|archived|downloaded|printed|crawled) (?:on|by|in|at|from)"
    r"|(?:posted|published) (?:on|at)|this page (?:was|has been)|you are visitor"
    r"|last (?:updated|modified|edited|reviewed)|powered by|share (?:this|on)|follow us"
    r"|(?:subscribe to|sign up for) (?:our|the) newsletter|skip to (?:main )?content"
    r"|(?:we use|this (?:web)?site uses) cookies|(?:source|url|来源)[:：] ?(?:https?://|www\.)|(?:发布|更新)时间[:：])",
    re.IGNORECASE,
)
# A label and its value, as in "Tags: sea, whales" or "Written by Melville". It starts a line or a sentence.
FIELD = re.compile(
    r"(?:^|(?<=[.!?。！？\"”]))[^\w\n]*(?:(?P<label>[^\W\d]{1,20}(?: [^\W\d]{1,20}){0,2})[\"'*]{0,2} ?[:：](?!//)"
    r"|(?i:(?:written|posted|published) (?:by|in)|filed under|tagged)\b|[Bb]y(?= [A-Z]))"
    r"\s*(?P<value>[^\n]+)\s*\Z",
    re.MULTILINE,
)
MENU_ITEM = re.compile(
    r"(?:\W*(?:home|menu|news|blog|search|about(?: us)?|contact(?: us)?|privacy(?: policy)?|log ?in|sign (?:in|up)"
    r"|terms(?: of (?:use|service))?|subscribe|share|print|sitemap|advertisement|back to top|read more"
    r"|首页|登录|注册))+\W*",
    re.IGNORECASE,
)
# Three or more short items between separators, as in "Home | World | Sport".
NAVIGATION = re.compile(r"[^|»›·•>]{2,40}(?:(?:[|»›·•]| > )[^|»›·•>]{2,40}){2,}")
# These also divide the cells of a table, the items of a ranking and the factors of a product.
AMBIGUOUS_SEPARATOR = re.compile(r"[|·•>]")
# The tags that frame a page. Any other tag may be a tool call or a record.
PAGE_TAG = (
    r"</?(?i:!doctype|!--|html|head|body|meta|link|script|style|header|footer|nav|main|article|section|div|span"
    r"|table|tr|td|ul|li|img|pre|br|hr|p|a)(?![\w-])[^<>]*>"
)
ADDRESS_OR_TAGS = re.compile(rf"(?:https?://|www\.)\S+|(?:{PAGE_TAG}\s*)+")
# What a page counts. Beside any other word, as in "Divisors: 6" or "12 km", a number is content.
COUNTED = re.compile(
    r"\b(?:(?:view|visit|visitor|hit|read|comment|like|share|vote|download|follower|post|page)s?|replies|id)\b"
    r"|阅读|浏览|点击|访问|评论|点赞|页",
    re.IGNORECASE,
)
FORMULA_OR_CALL = re.compile(r"[{}=+*^]|\w\(|\d ?[-/] ?\d")
# Each Chinese or Japanese character counts as a word.
WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+")
DIGITS = re.compile(r"\d+")
DIGIT_FIRST = re.compile(r"\W*\d")
MAX_NOTICE_CHARACTERS = 300
MAX_WORDS_BESIDE_DATE = 6
# A counter is a line such as "Views: 1,204".
MAX_COUNTER_WORDS = 3
MAX_COUNTER_NUMBERS = 4
MAX_TITLE_WORDS = 10


def has_speaker(text: str) -> bool:
    """Whether the text holds the label of a turn. Looking only before colons is ten times as fast as everywhere."""
    ends = (colon.end() for colon in COLON.finditer(text))
    return bool(ROLE.search(text)) or any(SPEAKER.search(text, end - MAX_SPEAKER_CHARACTERS, end) for end in ends)


def is_exchange(text: str) -> bool:
    """Whether the text holds a question, or the label of a turn such as `User:`."""
    return bool(QUESTION_MARK.search(text)) or has_speaker(text)


def is_request_or_call(line: str) -> bool:
    """Whether the line reads as a question, an instruction or a tool call, in which each word is the very point."""
    return bool(REQUEST.search(line) or UNMARKED_QUESTION.search(line) or CALL.search(line))


def ends_in_speaker(text: str, end: int) -> bool:
    """Whether `text[:end]` ends with the label of a turn, so that what follows is that turn."""
    last_words = text[max(end - 30, 0) : end].rstrip(" \r\n:*")
    labels = (*SPEAKER.finditer(f"{last_words}:"), *ROLE.finditer(last_words))
    return any(label.end() >= len(last_words) for label in labels)


def is_in_field(text: str, window_start: int, position: int, line_end: int) -> bool:
    """Whether `position` lies in a `FIELD` that says something of the text, and is no date, address or counter."""
    field = FIELD.search(text, window_start, line_end)
    if not field or field.start() > position:
        return False
    label = field["label"] or ""
    value = DATE.sub("", field["value"]).strip()
    if NOTICE.search(f"{label}:") or ADDRESS_OR_TAGS.fullmatch(value):
        return False
    if COUNTED.search(label):
        return bool(WORD.search(value)) and not DIGIT_FIRST.match(value)
    return bool(WORD.search(value) or DIGITS.search(value))


def is_menu(line: str) -> bool:
    """Whether the line is a site's menu. Where it could be a table's row, one of its items must be a stock one."""
    if not NAVIGATION.fullmatch(line):
        return bool(MENU_ITEM.fullmatch(line))
    items = AMBIGUOUS_SEPARATOR.split(line)
    return len(items) == 1 or any(map(MENU_ITEM.fullmatch, items))


def is_header_or_footer(line: str) -> bool:
    """Whether the line is a notice, a menu, an address, a date line or a counter."""
    if len(line) > MAX_NOTICE_CHARACTERS or is_exchange(line):
        return False
    if NOTICE.search(line) or is_menu(line) or ADDRESS_OR_TAGS.fullmatch(line):
        return True
    # What remains is a date line or a counter.
    if not DIGITS.search(line) or SENTENCE_END.search(line):
        return False
    without_dates, num_dates = DATE.subn("", line)
    if FORMULA_OR_CALL.search(without_dates) or is_request_or_call(line):
        return False
    num_words = len(WORD.findall(without_dates))
    # Such as "cancel order 12", which someone typed.
    if num_words > 1 and line[0].islower() and ":" not in line:
        return False
    if num_dates:
        return num_words <= MAX_WORDS_BESIDE_DATE
    is_short = num_words <= MAX_COUNTER_WORDS and 1 <= len(DIGITS.findall(line)) <= MAX_COUNTER_NUMBERS
    return is_short and bool(COUNTED.search(line))


def is_title(line: str) -> bool:
    """Whether the line is a few capitalized words that make no sentence, such as the name of a site."""
    words = WORD.findall(line)
    is_capitalized = any(map(str.istitle, words)) and all(
        word.istitle() or (word.isascii() and len(word) <= 3) for word in words
    )
    is_plain = not (SENTENCE_END.search(line) or FORMULA_OR_CALL.search(line) or is_exchange(line))
    return len(words) <= MAX_TITLE_WORDS and is_capitalized and is_plain and not is_request_or_call(line)
