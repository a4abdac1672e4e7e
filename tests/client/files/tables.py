def values(table):
    rows = list(table.rows())
    assert len(rows) == table.count
    assert [row.error for row in rows] == [None] * len(rows)
    return [row.values for row in rows]
