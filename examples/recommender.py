"""Predict ratings from user and item vectors: python examples/recommender.py RATINGS_FILE [--devices N]

Each line of the file, which may be gzipped, is `user::item::rating`, and perhaps more.
"""

import argparse
import gzip

import numpy as np

import sparcel as sp

WIDTH = 16


def predict(p, batch):
    user, item = p["user"][batch["user"]], p["item"][batch["item"]]
    return user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(-1)  # the first column is a bias


def loss(p, batch):
    size = (p["user"][batch["user"]] ** 2 + p["item"][batch["item"]] ** 2) @ np.float32([0.05] + [0.4] * WIDTH)
    return np.sum((predict(p, batch) - batch["rating"]) ** 2 + size)


def read(path):
    with (gzip.open if path.endswith(".gz") else open)(path, "rt") as file:
        users, items, ratings = zip(*(line.split("::")[:3] for line in file if line.strip()), strict=True)
    return {
        "user": np.unique(users, return_inverse=True)[1],
        "item": np.unique(items, return_inverse=True)[1],
        "rating": np.array(ratings, np.float32),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file")
    parser.add_argument("--devices", type=int, default=2)
    args = parser.parse_args()

    data = read(args.ratings_file)
    order = np.random.default_rng(0).permutation(len(data["rating"]))
    train, test = ({name: data[name][part] for name in data} for part in np.split(order, [len(order) * 4 // 5]))
    mean = train["rating"].mean()
    train["rating"] -= mean

    params = {name: sp.init.normal((data[name].max() + 1, 1 + WIDTH), std=0.02) for name in ("user", "item")}
    with sp.Trainer(loss, params, sp.optim.Adagrad(0.2, initial=10), devices=args.devices) as trainer:
        trainer.fit(train, batch_size=2048, epochs=8)
        print(trainer.plan)
        errors = mean + trainer.predict(predict, test, batch_size=8192) - test["rating"]
    print(f"held-out RMSE: {np.sqrt(np.mean(errors**2)):.3f}")


if __name__ == "__main__":
    main()
