"""What the fine-tuning example makes of a user's file."""

import csv
import gzip
import io
import json
import random
import tracemalloc
from pydoc_data.topics import topics

import pytest

pytest.importorskip("datasets", reason="needs `make finetune-environment`")
pytest.importorskip("peft", reason="needs `make finetune-environment`")

import datasets
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from examples.finetune import tokens
from examples.finetune.data import read_examples
from examples.finetune.settings import InputError, Settings
from examples.finetune.store import IGNORED
from language_models import make_tokenizer
from tests.examples.finetune_runs import SUMS, as_lines

TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ preface }}"
    "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}"
    "{% for call in turn.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def in_parts(message):
    return message | {
        "content": [{"type": "text", "text": own} for own in ("", message["content"])]
    }


def call(**arguments):
    function = {"name": "add", "arguments": arguments}
    return turn("assistant", None, tool_calls=[{"type": "function", "function": function}])


def as_table(records, separator=","):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), delimiter=separator)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().replace("\r\n", "\n")


Q, A = turn("user", "q"), turn("assistant", "a")


class Reader:
    """Gives each example's text, with «» round what is learnt."""

    def __init__(self, folder):
        self.folder, self.tokenizer = folder, make_tokenizer()

    def __call__(self, content, name="data.jsonl", format=None, context=None, **settings):
        path = self.folder / name
        if isinstance(content, list) and name.endswith(".parquet"):
            datasets.Dataset.from_list(content).to_parquet(path)
        else:
            content = as_lines(content) if isinstance(content, list) else content
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        self.examples, self.summary = read_examples(
            path, format, self.tokenizer, Settings(**settings), context
        )
        return [self._shown(*example) for example in self.examples]

    def _shown(self, tokens, labels):
        symbols = self.tokenizer.convert_ids_to_tokens(tokens.tolist())
        assert ((labels == tokens) | (labels == IGNORED)).all()
        pairs = zip(symbols, labels.tolist(), strict=True)
        return "".join(own if label == IGNORED else f"«{own}»" for own, label in pairs).replace(
            "»«", ""
        )


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def test_prompts_are_masked_and_text_is_packed(read):
    records = [
        {"text": "one"},
        SUMS[0],
        {"messages": [Q, A, Q, A, Q], "id": 3, "prompt": "q"},
        {"text": "two", "prompt": None},
    ]
    assert read(records) == [
        "0 + 1 =« 1</s>»",
        "user:q</s>assistant:«a</s>»" * 2,
        "«one</s>two</s>»",
    ]
    assert "Fields that are not read: 'id', 'prompt'." in read.summary
    assert read("abcdefg\r\n", "story.txt", length=4) == ["«abcd»", "«defg»", "«g</s>»"]
    assert [len(own) - 2 for own in read("a" * 600, "story.txt")] == [256, 256, 94]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [Q, A | {"weight": 0}, Q, A | {"weight": 1}]}, "user:q</s>assistant:a</s>"),
        ({"prompt": [Q, A, Q], "completion": [A]}, "user:q</s>assistant:a</s>"),
        ({"messages": [in_parts(Q), in_parts(A)]}, ""),
        ({"messages": json.dumps([Q, A]), "tools": []}, ""),
        ({"instruction": "q", "input": "", "output": "a", "text": "q a"}, ""),
        ({"instruction": "q", "output": "a", "system": "s"}, "system:s</s>"),
        (
            {"instruction": "q", "output": "a", "history": [["b", "c"]]},
            "user:b</s>assistant:«c</s>»",
        ),
    ],
)
@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_each_layout_of_a_chat(record, expected, name, read):
    assert read([record], name) == [expected + "user:q</s>assistant:«a</s>»"]


def test_sharegpt(read):
    pytest.importorskip("trl", reason="needs `make finetune-environment`")
    read.tokenizer.chat_template = TOOL_TEMPLATE
    values = "s", "q", '{"name": "add", "arguments": {"x": 1}}', "2", "a"
    roles = "system", "human", "function_call", "observation", "gpt"
    turns = [{"from": role, "value": value} for role, value in zip(roles, values, strict=True)]
    messages = [turn("system", "s"), Q, call(x=1), turn("tool", "2"), A]
    assert read([{"messages": messages}]) == read([{"conversations": turns}])
    assert "read as records (ShareGPT)" in read.summary


def test_alpaca_with_and_without_a_chat_template(read):
    records = [{"instruction": "q", "input": "i", "output": "a"}]
    assert read(records) == ["user:q\n\ni</s>assistant:«a</s>»"]
    read.tokenizer.chat_template = None
    assert read(records) == ["### Instruction:\nq\n\n### Input:\ni\n\n### Response:\n«a</s>»"]
    with pytest.raises(InputError, match="line 1: this model has no chat template"):
        read([{"messages": [Q, A]}])


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_tools_and_their_calls(name, read):
    read.tokenizer.chat_template = TOOL_TEMPLATE
    options = {"tools": TOOLS, "chat_template_kwargs": {"preface": "!"}}
    chats = [[Q, call(x=1), turn("tool", "2"), A], [Q, call(y="b")]]
    start = json.dumps(TOOLS) + '!user:q</s>assistant:«{"name": "add", "arguments": '
    expected = [start + '{"x": 1}}</s>»tool:2</s>assistant:«a</s>»', start + '{"y": "b"}}</s>»']
    assert read([{"messages": own} | options for own in chats], name) == expected
    chats[1][1]["tool_calls"][0]["function"]["arguments"] = '{"y":"b"}'
    assert (
        read([options | {"messages": chats[1], "tools": json.dumps(TOOLS)}], name) == expected[1:]
    )


def test_what_the_template_drops_is_not_passed_over(read):
    template = read.tokenizer.chat_template
    read.tokenizer.chat_template = template.replace("messages", "messages if turn.role != 'tool'")
    with pytest.raises(InputError, match="leaves out the tools' results"):
        read([{"messages": [Q, turn("tool", "2"), A]}])
    assert read([{"messages": [A, Q, A]}]) == ["assistant:a</s>user:q</s>assistant:«a</s>»"]
    assert "hides where an answer starts: 1 record, at line 1." in read.summary


def test_an_answer_that_the_template_rewrites_gets_its_own_example(read):
    read.tokenizer.chat_template = read.tokenizer.chat_template.replace(
        "{{ turn.content }}", "{{ '!' if loop.last and turn.role != 'user' }}{{ turn.content }}"
    )
    last = "user:q</s>assistant:«!a</s>»"
    expected = [f"user:q</s>assistant:a</s>{last}", last]
    assert read([{"messages": [Q, A, Q, A]}]) == expected
    assert "rewrites earlier answers: 1 record, at line 1." in read.summary
    assert read([{"messages": [Q, A, Q, A]}], version=1) == expected[:1]


def test_records_with_no_answer_are_counted(read):
    unanswered = [
        {"messages": [Q]},
        {"messages": []},
        {"messages": [Q, A | {"weight": 0}]},
        {"messages": [Q, turn("assistant", None)]},
        {"prompt": "q", "completion": ""},
        {"prompt": "q", "completion": None},
        {"prompt": [Q, A], "completion": []},
        {"instruction": "q", "output": " "},
    ]
    assert read([SUMS[0], *unanswered, {"text": ""}]) == ["0 + 1 =« 1</s>»"]
    assert "Left out, with no answer: 8 records, the first at line 2." in read.summary
    assert "Left out, with no text: 1 record, at line 10." in read.summary


def test_long_records_are_whole_or_counted(read):
    assert read([{"prompt": "q", "completion": "a" * 3000}], context=4096) == [
        f"q«{'a' * 3000}</s>»"
    ]
    records = [*SUMS[:2], {"prompt": "a long prompt", "completion": "unseen"}]
    for options, limit in (
        ({"length": 10}, "--length 10"),
        ({"context": 10}, "the model's 10 tokens"),
    ):
        assert read(records, **options) == ["0 + 1 =« 1</s>»", "0 + 7 =« 7 »"]
        assert f"Cut to {limit}: 1 record, at line 2." in read.summary
        assert f"nothing to learn within {limit}: 1 record, at line 3." in read.summary


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("DATA.JSONL", lambda records: "\ufeff" + as_lines(records).replace("\n", "\r\n\r\n")),
        ("a::b [1]*.json", lambda records: as_lines(records).rstrip()),
        ("data.json", lambda records: "\n" + json.dumps(records, indent=2)),
        ("data.json", json.dumps),
        ("data.ndjson", lambda records: "\r".join(json.dumps(own, indent=2) for own in records)),
        ("data.jsonl.gz", lambda records: gzip.compress(as_lines(records).encode())),
        ("data.parquet", list),
        ("data.csv", as_table),
        (
            "data.csv",
            lambda records: "\ufeff\r\n" + as_table(records).replace("\n", "\r\n") + ",\r\n",
        ),
        ("data.csv", lambda records: as_table(records, ";").replace("prompt;", "Prompt ;")),
        ("data.tsv", lambda records: as_table(records, "\t")),
    ],
)
def test_files_as_people_save_them(name, write, read):
    answers = "4.50", "2024-01-02", "007", "NA", "null", "true", ' "a", b;\n\nsm\xc5\x85next'
    records = [{"prompt": "q", "completion": own} for own in answers for _ in range(20)]
    assert read(write(records), name) == [f"q«{own['completion']}</s>»" for own in records]


def test_the_ending_or_the_flag_says_how_a_file_is_read(read):
    content = '{"text": "a"}'
    assert read(content, "data.txt") == read(content, format="text") == [f"«{content}</s>»"]
    assert "read as plain text" in read.summary
    assert read(content, "data.txt", format="records") == ["«a</s>»"]
    assert read("text\na", "data", format="csv") == ["«a</s>»"]
    assert "read as records (text)" in read.summary
    for name in "data.xlsx", "data":
        with pytest.raises(InputError, match=rf"{name} does not say .* --format text .* \.jsonl"):
            read(content, name)


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("", "has nothing to learn"),
        (
            [{"prompt": "a", "chosen": "b"}],
            "nothing to learn.\n.*no answer.*\n.*not read: 'chosen'",
        ),
        (as_lines(SUMS * 9) + '\n{"text": "cut', "line 92, column 10: Unterminated string"),
        ('[{"text": "a"}\n{"text": "b"}]', "line 2, column 1: Expecting ','"),
        ('[{"text": "a"},\n', "Expecting value"),
        ([{"question": "a"}], "line 1: found {'question': 'str'}, expected just one of"),
        ([{"prompt": "a", "completion": 4}], "'completion': 'int'"),
        ([{"text": "a", "prompt": "b", "completion": "c"}], "expected just one of"),
        (json.dumps([{"text": "a"}, 5]), "record 2: found int"),
        ([{"messages": [{"from": "human"}]}], 'each message needs a "role"'),
        ([{"messages": [Q, {"role": "assistant", "text": "a"}]}], 'but no "content"'),
        ([{"messages": [turn("user", None), A]}], 'but no "content"'),
        ([{"messages": [Q, turn("robot", "a")]}], 'the role "robot"'),
        ([{"messages": [Q, A | {"weight": 0.5}]}], "0.5, expected 0 or 1"),
        ([{"messages": [turn("user", [{"type": "image_url"}]), A]}], 'the type "image_url"'),
        ([{"messages": [Q, A], "tools": TOOLS}], 'template leaves out "tools"'),
        ([{"messages": [Q, call(x=1)]}], 'template leaves out "tool_calls"'),
        ([SUMS[0] | {"tools": TOOLS}], '"tools" can be learnt only in a chat'),
        ('{"text": "\\ud83d"}', "line 1: .* surrogates not allowed"),
        (as_lines(SUMS).encode("utf-16"), "is not UTF-8 text"),
        (as_lines(SUMS).encode("utf-16-le"), "is not UTF-8 text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_records_name_the_cause(content, pattern, read):
    with pytest.raises(InputError, match=pattern):
        read(content)


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("data.csv", "question,answer\nq,a", "row 2: found {'question': 'str', 'answer': 'str'}"),
        ("data.csv", "text\none, two", "row 2: it has more cells than the header"),
        ("data.csv", "text\n" + "a\n" * 63 + "b,c,d,e\n", "row 65: it has more|in line 65, saw 4"),
        ("data.csv", 'text\n"a\nb\n', "cannot be read as csv: unexpected end of data"),
        ("data.csv", 'text\n"Hi" she said', "cannot be read as csv: ',' expected after"),
        ("data.csv", "text,Text\na,b", 'two columns are named "text"'),
        ("data.csv", "text\ncaf\xe9".encode("cp1252"), "is not UTF-8 text"),
        ("data.parquet", "text", "cannot be read as parquet"),
        ("data.txt.gz", gzip.compress(b"text")[:-9], "cannot be read as text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_cause(name, content, pattern, read):
    with pytest.raises(InputError, match=pattern):
        read(content, name)


@pytest.mark.parametrize("splits_words", [True, False])
def test_a_text_in_windows_has_the_tokens_of_the_whole(splits_words, monkeypatch):
    """With a tokenizer like GPT-2's, and with one like Llama 2's, which marks a text's start."""
    text = topics["types"][:6000] + "=" * 1501 + " \U0001f600" * 300 + topics["calls"][:3000]
    inner = Tokenizer(models.BPE())
    if splits_words:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        inner.normalizer = normalizers.Prepend(" ")
        inner.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
        )
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "</s>"], max_token_length=8, show_progress=False
    )
    inner.train_from_iterator(text.splitlines(), trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    monkeypatch.setattr(tokens, "_WINDOW", 500)
    monkeypatch.setattr(tokens, "_OVERLAP", 150)
    parts = list(tokens.document_tokens(text.splitlines(keepends=True), tokenizer))
    assert len(parts) > 10
    whole = tokenizer(text).input_ids + [1] * splits_words
    assert [token for part in parts for token in part] == whole


@pytest.mark.parametrize("name", ["data.txt", "data.json"])
def test_memory_does_not_grow_with_the_file(name, tmp_path, monkeypatch):
    def peak(count):
        lines = [random.Random(line).randbytes(500).hex() for line in range(count)]
        records = [{"prompt": "q", "completion": own[:100], "note": own} for own in lines]
        path.write_text(json.dumps(records, indent=1) if name == "data.json" else "\n".join(lines))
        tracemalloc.start()
        try:
            examples, _ = read_examples(path, None, tokenizer, Settings(), None)
            assert sum(len(own.tokens) for own in examples) > 100 * count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    path, tokenizer = tmp_path / name, make_tokenizer()
    monkeypatch.setattr(tokens, "_WINDOW", 2**14)
    monkeypatch.setattr(tokens, "_OVERLAP", 2**8)
    peak(1)  # the first call imports
    assert peak(500) - peak(200) < 150_000  # half of the text that is added


def test_a_checkpoint_of_the_release_finds_its_data_unchanged(read):
    """The digests are those that the release's example gave."""
    records = [
        {"text": "one " * 30, "instruction": "q", "output": "a"},
        {"messages": [Q, A | {"weight": 0}, Q, turn("assistant", "")], "tools": TOOLS},
        {"prompt": "q", "completion": ""},
        *SUMS,
        {"text": "two"},
    ]
    read(records, length=48, version=1)
    assert (
        read.examples.fingerprint
        == "5e0a2c93b873ab56923c15ebb2203c53fe69df288ae9bae24eb417c186c18a51"
    )
    read("".join(f"line {n}\r\n" for n in range(9000)) + " \n", "data.txt", length=48, version=1)
    assert (
        read.examples.fingerprint
        == "81016d82e591d79cfe189e079b84faed365a3805e9560813a4fef01eb5c1a3af"
    )
