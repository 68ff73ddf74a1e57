"""This package turns a log's files, of any format, into one DuckDB view of checked events.

`main_log.read_log` runs the stages below, and is the place to start reading. `bst_jax.data.store`
then turns the view into arrays. Serving calls single stages, so that the events which a trained
model is given are read by the same rules as its log was.

Terms
-----
event        One user, one item and one time.
impression   An event that a model learns to label, such as an item that was shown.
request      The impressions that were shown together, such as one page of search results.
basket       Items that one row lists without a label for each, such as those of one purchase.
example      An impression with its label, as a model is trained or measured on it.
behaviour    Events that only enter users' histories, and are never examples.
second log   A file of behaviour or of clicks, which is read beside the main log.
history      In `is_history` arguments: a table of events that is given to a trained model.
update       A run that trains an earlier run's model further, on a newer log.
key          A config key, such as `data.columns.user`. Errors name the key that would mend them.
extras       The optional columns that are not features: request, shown (the display position),
             weight, split, true_probability, item_history and category_history.
field        A feature's name in our SQL: `category`, `action` or `feature_N`.
relation     SQL that can follow `FROM`: a table's name, a call of `read_csv`, or a subquery.

Stages
------
1. Find the files. `bst_jax.data.layouts` names them, with the help of `sources` and `parts`.
   `output_records` tells the files that our own commands wrote from data.
2. Open them. `reader` tells each file's format (`formats`), and passes it to `delimited`,
   `json_lines`, `typed` or `workbooks`. The result is a `tables.Table`, which holds no rows, but
   SQL that reads each column as text in one spelling (`spelling`).
3. Get one item and one label into each row. `list_rows` splits rows that list several items
   (with `item_lists`, `list_columns` and `list_checks`). `labels` finds the label column.
   `label_checks` and `shape_checks` refuse a log that would be misread, and `exclusions` makes
   the rules for rows that are not events. What is learned here is recorded in `conventions`.
4. Load the rows into `raw_events`, in `log.load_events`, and parse their times (`times`, with
   `time_detection`, `time_formats` and `zones`).
5. Mend and check `raw_events` in place. `order_lines` fills the blank cells of an order's later
   lines. `dropped` and `strays` decide which rows are left out. `side_tables` loads the users and
   the items. Where clicks are rows of their own (`click_detection`), `click_rows` labels the
   impressions with them. `requests` gives all rows of a request one time.
6. Describe the result. `kinds` infers each feature's kind, `display_positions` and `order_shown`
   settle what is known of the order on the page, and `column_roles` says what each column became.

`second_log` reads a file of behaviour or of clicks through stages 2 to 5, in a second database.
It compares that file with the main log (`id_spellings` and `coarse_times`).

Tables and views
----------------
The view `events` is the result. It has a row for each impression that is not dropped:

    row_index            the row's index in `raw_events`, which is the files' order
    user_id, item_id     text
    time                 microseconds since 1970, UTC; in a request, the time of its first row
    label                0 or 1; always 1 in a log without labels
    outcome_N            each of several labels: 0, 1, or -1 where it is missing
    category, action,    the features, as text, whether they come from the events or from a side
    feature_N            table; a list has chr(31) between its values
    <extra>_text         each of the extras, as text, such as `request_text` and `shown_text`
    lag                  microseconds from `time` to the row's logged time, if any row was moved
    click_time,          the time of the first click, and the microseconds from `time` to it, if
    label_lag            clicks are rows of their own
    part                 the index of the file that the row came from
    bad_time, bad_label, the text of a time or a label that did not parse, and the index of that
    bad_outcome          label's column; they are for error messages

The view `other_actions` has the rows that are not impressions: clicks that matched none, and
actions such as views. It has the same columns, without the side tables' features.

The table `raw_events` lies under both views. It also holds the dropped rows, and these columns:

    is_impression        false for a click, and for any other action among the impressions
    excluded_N           whether the N-th exclusion applies to the row
    order_key            a hash of the number of the row's purchase order
    logged_<field>       in an update, a side table's feature as the row itself states it

The tables `users` and `items` have one row for each `user_id` or `item_id`, with its features.
`raw_users` and `raw_items` hold them as they were loaded.

Some stages leave a table for a later step, and describe its columns where they make it:
`list_sample` (`list_columns`), `parsed_lists` (`list_rows`), `orders` (`order_lines`), `clicks` and
`matches` (`click_rows`), `moved` (`requests`), `categories` (`kinds`), and `order_sample` and
`position_candidates` (`order_shown`).
"""
