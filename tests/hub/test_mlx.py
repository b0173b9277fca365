import lowbit


def test_an_mlx_folder_is_pushed_and_fetched(hub, out):
    lowbit.compress("lab/base", "mlx8", out, push_to_hub="me/base-mlx")
    assert lowbit.verify("me/base-mlx", source="lab/base").ok
    card = hub.repos["me/base-mlx"].files()["README.md"].decode()
    assert "library_name: mlx" in card and "mlx_lm.generate --model me/base-mlx" in card
