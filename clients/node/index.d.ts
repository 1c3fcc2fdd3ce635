export interface ConnectOptions {
  /** For `rediss://`: PEM certificates to trust in place of Node's own. */
  ca?: string | Uint8Array;
  /** How long to wait for the server, in milliseconds. Keep it above the origin's `queue_wait` plus `timeout`. Default 30,000. */
  timeout?: number;
}

export interface LoadOptions<T> {
  /** The value ends when one of these is purged. A function is not called for an absence. */
  tags?: readonly string[] | ((value: NonNullable<T>) => readonly string[]);
}

/** `null` and `undefined` both mean that the key has no value, and both come back as `undefined`. */
export type Found<T> = T extends null | undefined ? undefined : T;

export interface Shed {
  /**
   * The value of `key`, which is `CACHE:KEY`. Of all the callers in the fleet who miss it, one runs `load`.
   * If that throws, its caller gets the error, and those who waited get a `ShedError` with the code `ORIGIN`.
   * A value ends with every value that its `load` got from `getOrSet`.
   * While the server is out of reach, `load` runs and nothing is stored.
   */
  getOrSet<T>(key: string, load: () => T | PromiseLike<T>, options?: LoadOptions<T>): Promise<Found<T>>;
  /** Once this resolves, nobody gets a value of these keys that was loaded before. Call it after the commit. */
  invalidate(...keys: string[]): Promise<void>;
  /** The same, for every value that has one of these tags. */
  purge(...tags: string[]): Promise<void>;
  /** Closes every connection. Later calls reject, and loads under way are not stored. */
  close(): void;
}

/** A refusal by the server, or a failure to reach it. */
export class ShedError extends Error {
  /** The first word of the server's error, such as `ORIGIN`, `TIMEOUT` or `OVERLOADED`; or `CONNECTION`, `CLOSED` or `CYCLE`. */
  readonly code: string;
}

/** A client of the server at `redis://:TOKEN@HOST:6380`, or `rediss://` for TLS. It connects when first used. */
export function connect(url: string, options?: ConnectOptions): Shed;
