//! A shop's product API on axum and PostgreSQL, with snowshed between them. See `README.md`.

use std::env;
use std::fmt::Display;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use deadpool_postgres::tokio_postgres::NoTls;
use deadpool_postgres::{Manager, Pool};
use serde::{Deserialize, Serialize};
use snowshed::{BoxError, Cache, Shed};
use tokio::net::TcpListener;

const SCHEMA: &str = "CREATE TABLE IF NOT EXISTS shop_products
    (id bigint PRIMARY KEY, name text NOT NULL, cents integer NOT NULL)";

#[derive(Clone, Serialize, Deserialize)]
struct Product {
    name: String,
    cents: i32,
}

#[derive(Clone)]
struct Shop {
    database: Pool,
    products: Cache<i64, Product>,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL to a postgres:// URL")?;
    // The origin's budget runs 16 loads at most, which leaves the other connections for writes.
    let database = Pool::builder(Manager::new(url.parse()?, NoTls)).max_size(20).build()?;
    database.get().await?.batch_execute(SCHEMA).await?;

    let shed = match env::var("REDIS_URL") {
        Ok(url) => Shed::connect(&url).await?,
        Err(_) => Shed::embedded(),
    };
    let pool = database.clone();
    let products = shed.cache("product").build_batch(move |ids| find_products(pool.clone(), ids));

    let routes = Router::new().route("/products/{id}", get(read).put(write));
    let address = env::var("LISTEN").unwrap_or_else(|_| "127.0.0.1:3000".into());
    let listener = TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, routes.with_state(Shop { database, products }))
        .with_graceful_shutdown(async { drop(tokio::signal::ctrl_c().await) })
        .await?;
    // A node that leaves properly keeps no other node's invalidations waiting.
    shed.close().await;
    Ok(())
}

/// The loader. Misses that wait at the same time arrive together, and an id left out is absent.
async fn find_products(database: Pool, ids: Vec<i64>) -> Result<Vec<(i64, Product)>, BoxError> {
    let query = "SELECT id, name, cents FROM shop_products WHERE id = ANY($1)";
    let rows = database.get().await?.query(query, &[&ids]).await?;
    Ok(rows
        .iter()
        .map(|row| (row.get(0), Product { name: row.get(1), cents: row.get(2) }))
        .collect())
}

async fn read(State(shop): State<Shop>, Path(id): Path<i64>) -> Result<Json<Product>, StatusCode> {
    let product = shop.products.get(&id).await.map_err(unavailable)?;
    product.map(|product| Json(Product::clone(&product))).ok_or(StatusCode::NOT_FOUND)
}

async fn write(
    State(shop): State<Shop>,
    Path(id): Path<i64>,
    Json(product): Json<Product>,
) -> Result<StatusCode, StatusCode> {
    // axum drops a handler whose client hangs up. In a task, the invalidation always follows the write.
    tokio::spawn(save(shop, id, product)).await.map_err(unavailable)?.map_err(unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn save(shop: Shop, id: i64, product: Product) -> Result<(), BoxError> {
    let upsert = "INSERT INTO shop_products VALUES ($1, $2, $3)
        ON CONFLICT (id) DO UPDATE SET name = $2, cents = $3";
    let saved =
        shop.database.get().await?.execute(upsert, &[&id, &product.name, &product.cents]).await;
    // Also after an error, since a write whose reply was lost may have committed.
    shop.products.invalidate(&id).await?;
    Ok(saved.map(drop)?)
}

fn unavailable(error: impl Display) -> StatusCode {
    eprintln!("{error}");
    StatusCode::SERVICE_UNAVAILABLE
}
