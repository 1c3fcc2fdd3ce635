//! The commands through the real binary, and real clients against what it serves.

mod binary;
mod check;
mod clients;
mod deploy;
mod follow;
mod init;
mod logs;
mod operate;
mod pages;
mod recipes;
mod store;
mod tutorial;
