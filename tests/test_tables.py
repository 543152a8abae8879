"""`EmbeddingTable`, and the index spaces that models declare."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nextitem_jax as nx
from nextitem_jax.models.blend import Blend
from nextitem_jax.models.tables import EmbeddingTable
from nextitem_jax.models.variables import get_index_spaces, list_tables, wrap_tables

ROWS = np.arange(8, dtype=np.float32).reshape(4, 2)


def make_table(**options):
    return EmbeddingTable("items", jnp.asarray(ROWS), **options)


def test_embedding_table_returns_rows_in_shape_of_ids():
    np.testing.assert_array_equal(make_table()[jnp.array([[3], [1]])], [[[6, 7]], [[2, 3]]])


def test_embedding_table_reads_gathered_rows_through_row_indices():
    table = make_table(row_indices=jnp.array([9, 9, 3, 9, 9, 0]))
    np.testing.assert_array_equal(table[jnp.array([5, 2])], ROWS[[0, 3]])


def test_embedding_table_reads_extra_rows_past_its_end():
    table = make_table(extra_rows=np.array([[-1, -2], [-3, -4]], np.float32))
    np.testing.assert_array_equal(table[jnp.array([5, 3, 4, 0])], [[-3, -4], [6, 7], [-1, -2], [0, 1]])


def test_embedding_table_casts_lookups_but_not_gradients():
    def look_up(rows):
        return EmbeddingTable("items", rows, output_dtype="bfloat16")[jnp.array([1, 1, 2])]

    gradients = jax.grad(lambda rows: look_up(rows).sum())(jnp.asarray(ROWS))
    assert look_up(jnp.asarray(ROWS)).dtype == jnp.bfloat16
    assert gradients.dtype == jnp.float32
    np.testing.assert_array_equal(gradients[:, 0], [0, 2, 1, 0])


def test_embedding_table_records_flattened_ids_of_each_lookup():
    table = make_table(lookup_trace=[])
    table[jnp.array([[3], [1]])]
    table[jnp.array(2)]
    assert [ids.tolist() for ids in table.lookup_trace] == [[3, 1], [2]]


def test_embedding_table_rejects_access_to_whole_table():
    with pytest.raises(nx.UserError, match=r"\.T of a whole embedding table"):
        _ = make_table().T


def test_get_index_spaces_distinguishes_tables_with_equal_row_counts():
    model = nx.Fpmc().sized(num_items=5, num_users=5)
    assert get_index_spaces(model) == {"item": "items", "previous": "items", "user": "users"}
    assert list_tables(model, "users") == ["user"]
    assert list_tables(model, "items") == ["item", "previous"]


def test_get_index_spaces_prefixes_tables_of_blend_members():
    model = Blend(members=(nx.Fmc(), nx.Bprmf(use_bias=False)))
    assert get_index_spaces(model) == {"0/item": "items", "0/previous": "items", "1/item": "items", "1/user": "users"}


def test_get_index_spaces_supports_nested_blend():
    model = Blend(members=(Blend(members=(nx.Bprmf(use_bias=False),)),))
    assert get_index_spaces(model) == {"0/0/item": "items", "0/0/user": "users"}


def test_wrap_tables_adds_options_to_named_tables_only():
    model = nx.Bprmf(use_bias=False)
    variables = {"tables": {"user": ROWS, "item": ROWS}, "params": {}}
    variables = wrap_tables(model, variables, output_dtype={"item": "bfloat16"})
    tables = wrap_tables(model, variables, extra_rows={"user": ROWS})["tables"]
    assert tables["item"].index_space == "items"
    assert tables["item"].output_dtype == "bfloat16"
    assert tables["item"].extra_rows is None
    assert tables["user"].index_space == "users"
    assert tables["user"].output_dtype is None
    assert tables["user"].extra_rows is ROWS
