import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lowbit import InputError
from lowbit.recipe.bundled import GROUPS, bundled_recipes
from lowbit.recipe.load import load_recipe, parse_yaml
from lowbit.recipe.schema import Recipe

CLEAN = 'quantize:\n  bits: 3\n  group_size: 32\n  symmetric: false\nignore: ["*.mlp.*"]\n'


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "r.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_recipe(tmp_path / "r.yaml")[1]

    return read


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# größe\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace("  bits", "\tbits"),
        CLEAN.replace("  ", " " * 12).replace(" " * 12 + "bits", "\tbits"),
        CLEAN.replace("  ", "\u00a0\u00a0"),
        CLEAN.replace('"*.mlp.*"', "\u201c*.mlp.*\u201d"),
        CLEAN.replace("3\n", '"3"\n').replace("32", "'32'").replace("false", "No"),
        CLEAN.replace("3\n", "3.0\n").replace("32", "32.0"),
        CLEAN.replace("quantize", "Quantize").replace("group_size", "Group-Size") + "format: AUTO\n",
        CLEAN.replace('["*.mlp.*"]', '"*.mlp.*"'),
        f"---\n{CLEAN}overrides:\n...\n",
        CLEAN.replace("bits: 3", "<<: {bits: 3, group_size: 64}"),
    ],
)
def test_a_recipe_as_people_save_it(read, variant):
    recipe = read(variant)
    assert (recipe.quantize.bits, recipe.quantize.group_size, recipe.quantize.symmetric) == (3, 32, False)
    assert recipe == read(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("quantise: {bits: 4}", "unknown key 'quantise'. Did you mean 'quantize'?"),
        ("quantize: {groupsize: 4}", "'quantize.groupsize'. Did you mean 'group_size'?"),
        ("quantize: {}\nbits: 4", "belongs under quantize"),
        (
            "quantize: {}\noverrides: [{match: a, quantize: {bit: 8}}]",
            "'overrides[0].quantize.bit'. Did you mean 'bits'",
        ),
        ("quantize:\n  bits: 4\n  Bits: 8", "line 3: the key 'bits' is repeated"),
        ("quantize: {bits: 9}", "quantize.bits should be less than or equal to 8, not '9'"),
        ("quantize: {bits: four}", "quantize.bits should be a valid integer, not 'four'"),
        ("quantize: {group_size: 0}", "a positive number, not '0'"),
        ("quantize: {type: fp8, bits: 4}", "Set bits: 8"),
        ("quantize: {activations: token, group_size: 64}", "Set group_size: channel"),
        ("quantize: {group_size: tensor}", "Use group_size: channel"),
        ("quantize: 4", "quantize must be lines of 'key: value'"),
        ("quantize: {}\nignore: [*.mlp]", "in quotes"),
        ("quantize: {}\nignore: ['re:(']", "no regular expression"),
        ("quantize: {}\noverrides: [{quantize: {}}]", "'overrides[0].match' is missing"),
        ("", "compresses nothing"),
        ("- a", "a recipe must be lines of 'key: value'"),
        ("quantize: {}\n---\nquantize: {}", "2 YAML documents"),
        pytest.param("a: " + "[" * 50_000, "limit of 16 levels", id="deep"),
        pytest.param("#" * 300_000, "limit of 256.0 kB", id="large"),
        ("a: &a [*a]", "expands past the limit"),
        ("quantize: {}\nignore: [“a”]".encode("cp1252"), "line 2 is not UTF-8"),
        (b"\x00\x01\x02", "Save it as UTF-8"),
    ],
)
def test_a_bad_recipe_is_explained(read, content, message):
    with pytest.raises(InputError) as caught:
        read(content)
    assert message in str(caught.value)
    assert "r.yaml" in str(caught.value)


@pytest.mark.parametrize("width", [2, 4])
def test_a_list_of_mappings_may_be_indented_with_tabs(read, width):
    text = "quantize:\n  bits: 4\noverrides:\n  - match: a\n    quantize:\n        bits: 8\n        clip: true\n"
    assert read(text.replace(" " * width, "\t")) == read(text)


def test_aliases_cannot_multiply_without_end(read):
    levels = [f"k{i}: &k{i} [{', '.join([f'*k{i - 1}'] * 9)}]" for i in range(1, 12)]
    with pytest.raises(InputError, match="20,000 values"):
        read("\n".join(["k0: &k0 [x]", *levels]))


def test_a_file_comes_before_a_bundled_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_recipe("rtn4") == load_recipe("rtn4.yaml")
    (tmp_path / "rtn4.yaml").write_text("quantize: {bits: 5}")
    assert load_recipe("rtn4.yaml")[1].quantize.bits == 5
    with pytest.raises(InputError, match="Did you mean 'w8a8-fp8'"):
        load_recipe("w8a8fp8")


@pytest.mark.parametrize("name", bundled_recipes())
def test_bundled_recipes_load(name):
    found, recipe = load_recipe(name)
    assert found == name and isinstance(recipe, Recipe)


words = st.text("abc:*4 #'", min_size=1, max_size=6).map(str.strip).filter(bool)
keys = st.text("abc_", min_size=1, max_size=3)


@given(st.dictionaries(keys, st.recursive(words, lambda x: st.lists(x) | st.dictionaries(keys, x), max_leaves=8)))
def test_the_parser_reads_what_pyyaml_writes(document):
    assert parse_yaml(yaml.safe_dump(document), "test") == document


@given(st.text("quantize:bs4 \n-[]{},*&!|>?'\"\\<\t%", max_size=40))
def test_any_text_is_parsed_or_refused_in_words(text):
    try:
        assert isinstance(parse_yaml(text, "test"), dict | list | str)
    except InputError as error:
        assert str(error).startswith("test")


def test_each_bundled_recipe_is_in_one_group():
    assert sorted(name for names in GROUPS.values() for name in names) == list(bundled_recipes())


@pytest.mark.parametrize(("name", "nearest"), [("Q4_K_M", "gguf-q4"), ("q8_0", "gguf-q8"), ("TQ1_0", "gguf-ternary")])
def test_llama_cpps_names_lead_to_the_nearest_recipe(name, nearest):
    assert load_recipe(name)[1].model_dump() == load_recipe(nearest)[1].model_dump()


@pytest.mark.parametrize(
    ("name", "type", "method"),
    [("Q5_K_S", "q5_k", "auto"), ("IQ4_XS", "iq4_xs", "auto"), ("Q3_K_L", "q3_k", "gptq"), ("IQ2_M", "iq2_s", "gptq")],
)
def test_llama_cpps_names_keep_their_main_type(name, type, method):
    recipe = load_recipe(name)[1]
    assert (recipe.format, recipe.quantize.type, recipe.quantize.method, recipe.budget) == ("gguf", type, method, None)
